//! The service behind Envoy.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

#[derive(Clone)]
pub struct Upstream {
    pub port: u16,
    served: Arc<AtomicUsize>,
}

impl Upstream {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let upstream = Self { port: listener.local_addr().unwrap().port(), served: Arc::default() };
        let own = upstream.clone();
        thread::spawn(move || own.serve(listener));
        upstream
    }

    pub fn served(&self) -> usize {
        self.served.load(SeqCst)
    }

    #[tokio::main(flavor = "current_thread")]
    async fn serve(self, listener: std::net::TcpListener) {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let own = self.clone();
            let service = service_fn(move |request| own.clone().answer(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn answer(self, _: Request<Incoming>) -> Result<Response<String>, Infallible> {
        self.served.fetch_add(1, SeqCst);
        Ok(Response::builder().header("content-type", "text/plain").body("served".into()).unwrap())
    }
}
