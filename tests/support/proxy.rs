//! A TCP relay to Redis that a test can cut or point elsewhere.

use std::{net, sync::Arc, thread};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Proxy {
    port: u16,
    /// Where new connections go, and what ends the open ones.
    state: Arc<Mutex<(Option<u16>, CancellationToken)>>,
}

impl Proxy {
    pub fn start(target: u16) -> Self {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let state = Arc::new(Mutex::new((Some(target), CancellationToken::new())));
        let proxy = Self { port: listener.local_addr().unwrap().port(), state };
        let own = proxy.clone();
        thread::spawn(move || own.relay(listener));
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Open connections stay as they are.
    pub fn point_at(&self, target: Option<u16>) {
        self.state.lock().0 = target;
    }

    pub fn cut(&self) {
        std::mem::take(&mut self.state.lock().1).cancel();
    }

    #[tokio::main(flavor = "current_thread")]
    async fn relay(self, listener: net::TcpListener) {
        let listener = TcpListener::from_std(listener).unwrap();
        while let Ok((mut near, _)) = listener.accept().await {
            let (Some(target), cut) = self.state.lock().clone() else { continue };
            tokio::spawn(cut.run_until_cancelled_owned(async move {
                let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
                near.set_nodelay(true).and(far.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut near, &mut far).await
            }));
        }
    }
}
