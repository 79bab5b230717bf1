//! A bare HTTP/1.1 client for the gate, with one request in flight on each connection, as a proxy has.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::event::epoll;

use crate::{support::process::now, wire::Tally};

pub struct GateClient {
    /// Each with when its request was sent.
    connections: Vec<(TcpStream, Instant)>,
    ready: std::os::fd::OwnedFd,
    requests: Vec<String>,
    rng: fastrand::Rng,
}

impl GateClient {
    pub fn connect(
        address: &str,
        count: usize,
        values: impl Iterator<Item = String>,
    ) -> Result<Self> {
        let (ready, mut connections) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::new());
        for index in 0..count as u64 {
            let socket = TcpStream::connect(address)?;
            socket.set_nodelay(true)?;
            epoll::add(&ready, &socket, epoll::EventData::new_u64(index), epoll::EventFlags::IN)?;
            connections.push((socket, now()));
        }
        let request = |value| {
            format!("GET /v1/gate/bench HTTP/1.1\r\nhost: bench\r\nx-user: {value}\r\n\r\n")
        };
        Ok(Self {
            connections,
            ready,
            requests: values.map(request).collect(),
            rng: fastrand::Rng::with_seed(1),
        })
    }

    pub fn run(&mut self, time: Duration) -> Result<Tally> {
        let (end, mut open, mut tally) = (now() + time, self.connections.len(), Tally::default());
        let (mut events, mut reply) = (Vec::with_capacity(open), [0; 2048]);
        (0..open).try_for_each(|index| self.send(index))?;
        while open > 0 {
            epoll::wait(
                &self.ready,
                rustix::buffer::spare_capacity(&mut events),
                Some(&Duration::from_secs(30).try_into()?),
            )?;
            ensure!(!events.is_empty(), "the server does not answer");
            for index in events.drain(..).map(|event| event.data.u64() as usize) {
                let (socket, sent) = &mut self.connections[index];
                let length = socket.read(&mut reply)?;
                ensure!(
                    reply[..length].ends_with(b"\r\n\r\n"),
                    "a reply has a body, or came in parts"
                );
                tally.faulty += u64::from(!reply.starts_with(b"HTTP/1.1 200"));
                let arrived = now();
                tally.latencies.push(arrived - *sent);
                if arrived < end { self.send(index)? } else { open -= 1 }
            }
        }
        Ok(tally)
    }

    fn send(&mut self, index: usize) -> Result<()> {
        let (socket, sent) = &mut self.connections[index];
        *sent = now();
        Ok(socket.write_all(self.requests[self.rng.usize(..self.requests.len())].as_bytes())?)
    }
}
