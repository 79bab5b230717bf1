//! A TCP relay to a store that a test can cut, slow down, hold up, point elsewhere or rob of a reply.
//!
//! It runs on plain threads, since tokio's timers round up to a whole millisecond.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, OnceLock, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::process::{eventually, now};

const CHUNK_BYTES: usize = 1 << 16;
/// For each direction of a connection. Past this the sender has to wait.
const MAX_CHUNKS_UNDER_WAY: usize = 4096;

/// Stops, and closes its connections, when dropped.
pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Where new connections go. With none, they are closed at once.
    target: Option<u16>,
    /// So many of the next connections are closed at once.
    to_turn_away: usize,
    round_trip: Duration,
    /// The directions in which nothing is delivered.
    holding_back: &'static [Direction],
    sockets: Vec<Weak<TcpStream>>,
    stopped: bool,
    /// Until a reply has been dropped.
    to_drop: Option<Exchange>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Requests,
    Replies,
}

/// A request and its reply, each known by some text that it holds.
#[derive(Clone, Copy)]
pub struct Exchange {
    pub request: &'static str,
    pub reply: &'static str,
}

struct Chunk {
    due: Instant,
    bytes: Vec<u8>,
}

impl Proxy {
    pub fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { target: Some(target), ..State::default() }));
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !state.lock().stopped) {
                // If the target refuses, the caller finds its connection closed.
                connect(near, &state).ok();
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Open connections stay as they are.
    pub fn point_at(&self, target: Option<u16>) {
        self.state.lock().target = target;
    }

    /// Closes the next connections at once, as a load balancer does while its server restarts.
    pub fn turn_away(&self, connections: usize) {
        self.state.lock().to_turn_away = connections;
    }

    /// Adds this much to every round trip from now on, half in each direction. Bytes keep their
    /// order, and those sent close together travel together, as on a long wire.
    pub fn delay(&self, round_trip: Duration) {
        self.state.lock().round_trip = round_trip;
    }

    /// Delivers nothing more, in either direction, until [`Self::let_through`].
    pub fn hold_back(&self) {
        self.state.lock().holding_back = &[Direction::Requests, Direction::Replies];
    }

    pub fn hold_back_replies(&self) {
        self.state.lock().holding_back = &[Direction::Replies];
    }

    pub fn let_through(&self) {
        self.state.lock().holding_back = &[];
    }

    /// Delivers such a request, and nothing more in answer on its connection, which stays open. Returns
    /// once the store has sent such a reply there, so the store has surely done the work.
    pub fn drop_reply(&self, exchange: Exchange) {
        self.state.lock().to_drop = Some(exchange);
        eventually("a reply is dropped", || self.state.lock().to_drop.is_none().then_some(()));
    }

    /// Closes the open connections before it returns. What was still under way is lost.
    pub fn cut(&self) {
        for socket in self.state.lock().sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().stopped = true;
        self.point_at(None);
        self.cut();
        self.let_through();
        // Wakes the thread that accepts, so that it ends.
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

fn connect(near: TcpStream, state: &Arc<Mutex<State>>) -> io::Result<()> {
    // Locked throughout, so that a cut cannot miss a connection that is being made.
    let mut locked = state.lock();
    let Some(target) = locked.target else { return Ok(()) };
    if locked.to_turn_away > 0 {
        locked.to_turn_away -= 1;
        return Ok(());
    }
    let far = Arc::new(TcpStream::connect(("127.0.0.1", target))?);
    let near = Arc::new(near);
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    locked.sockets.retain(|socket| socket.strong_count() > 0);
    locked.sockets.extend([&near, &far].map(Arc::downgrade));
    // Set once this connection's replies are being dropped.
    let dropped = Arc::new(OnceLock::new());
    let seen = dropped.clone();
    relay(Direction::Requests, near.clone(), far.clone(), state.clone(), move |state, request| {
        if let Some(exchange) = state.to_drop.filter(|own| holds(request, own.request)) {
            seen.get_or_init(|| exchange);
        }
        true
    });
    relay(Direction::Replies, far, near, state.clone(), move |state, reply| {
        let Some(exchange) = dropped.get() else { return true };
        state.to_drop.take_if(|own| own.request == exchange.request && holds(reply, own.reply));
        false
    });
    Ok(())
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// One thread notes when each chunk arrives and another delivers it, so that delays do not add up.
fn relay(
    direction: Direction,
    from: Arc<TcpStream>,
    to: Arc<TcpStream>,
    state: Arc<Mutex<State>>,
    passes: impl Fn(&mut State, &[u8]) -> bool + Send + 'static,
) {
    let (sender, chunks) = mpsc::sync_channel(MAX_CHUNKS_UNDER_WAY);
    let delivery_state = state.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = (&*from).read(&mut buffer) {
            if !passes(&mut state.lock(), &buffer[..length]) {
                continue;
            }
            let due = now() + state.lock().round_trip / 2;
            if sender.send(Chunk { due, bytes: buffer[..length].to_vec() }).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for Chunk { due, bytes } in chunks {
            thread::sleep(due.saturating_duration_since(now()));
            while delivery_state.lock().holding_back.contains(&direction) {
                thread::sleep(Duration::from_millis(1));
            }
            if (&*to).write_all(&bytes).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Write).ok();
    });
}
