//! A bare HTTP/2 client for `ShouldRateLimit`, so that the load leaves the cores to the servers.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};

use crate::support::{
    client::{RateLimitRequest, request},
    process::now,
};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_OR_ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// Servers take 1,024 calls on a connection, or more.
const MAX_OPEN: usize = 1_000;

#[derive(Clone, Copy)]
pub enum Pace {
    /// So many calls in flight, each followed at once by the next.
    Closed(usize),
    /// So many calls a second. Latency counts from when a call was due.
    Fixed(f64),
}

#[derive(Default)]
pub struct Tally {
    pub denied: u64,
    /// Degraded answers, and calls with none.
    pub faulty: u64,
    pub latencies: Vec<Duration>,
}

struct Connection {
    socket: TcpStream,
    next_stream: u32,
    /// When each open call was due.
    open: HashMap<u32, Instant>,
    /// A call that is given a reservation is not over until that has been settled.
    settles: bool,
    token: Option<&'static str>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl Connection {
    fn open(address: &str, token: Option<&'static str>) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        let outbox = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        let (open, inbox) = Default::default();
        let mut own = Self { socket, next_stream: 1, open, settles: false, token, inbox, outbox };
        frame(&mut own.outbox, SETTINGS, 0, 0, &[]);
        // More than any run receives.
        frame(&mut own.outbox, WINDOW_UPDATE, 0, 0, &0x7fff_0000_u32.to_be_bytes());
        Ok(own)
    }

    fn call(&mut self, message: &[u8], due: Instant) {
        // POST and http from HPACK's static table, then four fields that the first call enters.
        let first = [
            &b"\x83\x86\x44\x3c/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"[..],
            b"\x41\x05bench\x5f\x10application/grpc\x40\x02te\x08trailers",
        ];
        match (self.next_stream, self.token) {
            (1, token) => {
                // A fifth field, whose name is the static table's `authorization`.
                let field = |token| {
                    let value = format!("Bearer {token}");
                    [&[0x57, value.len() as u8], value.as_bytes()].concat()
                };
                let fields = [first.concat(), token.map(field).unwrap_or_default()].concat();
                frame(&mut self.outbox, HEADERS, END_HEADERS, 1, &fields);
            }
            (stream, token) => {
                let fields: &[u8] = match token {
                    Some(_) => &[0x83, 0x86, 0xc2, 0xc1, 0xc0, 0xbf, 0xbe],
                    None => &[0x83, 0x86, 0xc1, 0xc0, 0xbf, 0xbe],
                };
                frame(&mut self.outbox, HEADERS, END_HEADERS, stream, fields);
            }
        }
        frame(&mut self.outbox, DATA, END_OR_ACK, self.next_stream, message);
        self.open.insert(self.next_stream, due);
        self.next_stream += 2;
    }

    fn receive(&mut self, buffer: &mut [u8], tally: &mut Tally) -> Result<()> {
        let length = self.socket.read(buffer)?;
        ensure!(length > 0, "the server hung up");
        self.inbox.extend_from_slice(&buffer[..length]);
        let arrived = now();
        let (mut rest, mut settles) = (&self.inbox[..], Vec::new());
        while let Some(Frame { kind, flags, stream, payload }) = Frame::take(&mut rest) {
            match (kind, flags & END_OR_ACK == 1) {
                (DATA, _) | (HEADERS, true) | (RESET, _) => {
                    if let Some(due) = self.open.remove(&stream) {
                        // After gRPC's five bytes, `overall_code` is the first field.
                        let code = payload
                            .get(5..7)
                            .filter(|_| kind == DATA && !payload.ends_with(DEGRADED));
                        tally.denied += u64::from(code == Some(&[8, 2]));
                        tally.faulty += u64::from(code.is_none());
                        match reservation_in(payload).filter(|_| self.settles) {
                            Some(id) => settles.push((settle_of(id), due)),
                            None => tally.latencies.push(arrived - due),
                        }
                    }
                }
                (SETTINGS, false) => frame(&mut self.outbox, SETTINGS, END_OR_ACK, 0, &[]),
                (PING, false) => frame(&mut self.outbox, PING, END_OR_ACK, 0, payload),
                (GOAWAY, _) => bail!("the server sent GOAWAY"),
                _ => {}
            }
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        settles.into_iter().for_each(|(message, due)| self.call(&message, due));
        Ok(())
    }
}

/// How an allowed answer ends whose dynamic metadata says `degraded: true`.
const DEGRADED: &[u8] = b"degraded\x12\x02\x20\x01";

/// From an answer's dynamic metadata, where it is a text of under 126 bytes.
fn reservation_in(answer: &[u8]) -> Option<&str> {
    let key = b"reservation\x12";
    let [_, _, length, rest @ ..] = &answer[memchr::memmem::find(answer, key)? + key.len()..]
    else {
        return None;
    };
    str::from_utf8(rest.get(..usize::from(*length))?).ok()
}

/// At another cost than the estimate, so that the budget changes.
fn settle_of(reservation: &str) -> Vec<u8> {
    let settle = request(&format!("penstock.settle={reservation}*2"));
    with_prefix(&RateLimitRequest { domain: "bench".into(), ..settle })
}

pub fn with_prefix(message: &RateLimitRequest) -> Vec<u8> {
    let body = message.encode_to_vec();
    [&[0][..], &(body.len() as u32).to_be_bytes(), &body].concat()
}

struct Frame<'a> {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `bytes`, if all of it has arrived.
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (&[high, middle, low, kind, flags], rest) = bytes.split_first_chunk()?;
        let (&stream, rest) = rest.split_first_chunk()?;
        let length = u32::from_be_bytes([0, high, middle, low]);
        let (payload, rest) = rest.split_at_checked(length as usize)?;
        *bytes = rest;
        Some(Self { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend_from_slice(payload);
}

pub struct Client {
    connections: Vec<Connection>,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy)]
enum Order {
    Random,
    InTurn,
}

impl Client {
    /// Deals the connections out among the addresses.
    pub fn connect(
        addresses: &[String],
        connections: usize,
        token: Option<&'static str>,
    ) -> Result<Self> {
        let addresses = addresses.iter().cycle().take(connections);
        let connections =
            addresses.map(|one| Connection::open(one, token)).collect::<Result<_>>()?;
        Ok(Self { connections, rng: fastrand::Rng::with_seed(1) })
    }

    pub fn set_settling(&mut self, settles: bool) {
        self.connections.iter_mut().for_each(|connection| connection.settles = settles);
    }

    /// Sends `messages` at random until the time is up, and awaits them.
    pub fn run(&mut self, messages: &[Vec<u8>], pace: Pace, time: Duration) -> Result<Tally> {
        self.send(messages, Order::Random, pace, time, u64::MAX)
    }

    /// Makes so many calls, going round `messages` in turn.
    pub fn fill(&mut self, messages: &[Vec<u8>], in_flight: usize, calls: u64) -> Result<Tally> {
        self.send(messages, Order::InTurn, Pace::Closed(in_flight), Duration::from_mins(10), calls)
    }

    fn send(
        &mut self,
        messages: &[Vec<u8>],
        order: Order,
        pace: Pace,
        time: Duration,
        most: u64,
    ) -> Result<Tally> {
        let count = self.connections.len();
        let mut buffer = vec![0; 1 << 18];
        let mut tally = Tally::default();
        let mut sent = 0;
        let started = now();
        loop {
            let moment = now();
            let due_of = |number: u64| match pace {
                Pace::Closed(_) => moment,
                Pace::Fixed(rate) => started + Duration::from_secs_f64(number as f64 / rate),
            };
            let is_wanted = |number| number < most && due_of(number) < started + time;
            let room =
                if let Pace::Closed(calls) = pace { calls.div_ceil(count) } else { MAX_OPEN };
            while is_wanted(sent) && due_of(sent) <= moment {
                let mut turn = (sent as usize..sent as usize + count).map(|index| index % count);
                let Some(index) = turn.find(|&index| self.connections[index].open.len() < room)
                else {
                    break;
                };
                let number = match order {
                    Order::Random => self.rng.usize(..messages.len()),
                    Order::InTurn => sent as usize % messages.len(),
                };
                self.connections[index].call(&messages[number], due_of(sent));
                sent += 1;
            }
            for own in self.connections.iter_mut().filter(|own| !own.outbox.is_empty()) {
                own.socket.write_all(&own.outbox)?;
                own.outbox.clear();
            }
            if !is_wanted(sent) && tally.latencies.len() as u64 == sent {
                return Ok(tally);
            }
            ensure!(
                moment < started + time + Duration::from_secs(30),
                "the server does not answer"
            );
            let next = Some(due_of(sent)).filter(|&due| is_wanted(sent) && due > moment);
            let patience =
                next.map_or(Duration::from_secs(1), |due| due.saturating_duration_since(now()));
            let mut sockets: Vec<_> = self
                .connections
                .iter()
                .map(|own| PollFd::new(&own.socket, PollFlags::IN))
                .collect();
            poll(&mut sockets, Some(&patience.try_into()?))?;
            let ready: Vec<_> =
                (0..count).filter(|&index| !sockets[index].revents().is_empty()).collect();
            ready
                .into_iter()
                .try_for_each(|index| self.connections[index].receive(&mut buffer, &mut tally))?;
        }
    }
}
