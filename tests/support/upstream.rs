//! The service behind Envoy.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

#[derive(Clone)]
pub struct Upstream {
    pub port: u16,
    served: Arc<AtomicUsize>,
    finishes: Arc<Semaphore>,
    workers: Arc<Semaphore>,
}

/// How long a request for `/work` or `/batch/work` takes a worker.
pub const WORK: Duration = Duration::from_millis(100);

impl Upstream {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let upstream = Self {
            port: listener.local_addr().unwrap().port(),
            served: Arc::default(),
            finishes: Arc::new(Semaphore::new(0)),
            workers: Arc::new(Semaphore::new(0)),
        };
        let own = upstream.clone();
        thread::spawn(move || own.serve(listener));
        upstream
    }

    pub fn served(&self) -> usize {
        self.served.load(SeqCst)
    }

    /// Lets so many requests for `/slow` end.
    pub fn finish_slow(&self, count: usize) {
        self.finishes.add_permits(count);
    }

    pub fn add_workers(&self, count: usize) {
        self.workers.add_permits(count);
    }

    /// Waits for them to finish their requests.
    #[tokio::main(flavor = "current_thread")]
    pub async fn remove_workers(&self, count: u32) {
        self.workers.acquire_many(count).await.unwrap().forget();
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

    async fn answer(self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        self.served.fetch_add(1, SeqCst);
        if request.uri().path() == "/slow" {
            self.finishes.acquire().await.unwrap().forget();
        }
        if request.uri().path().ends_with("/work") {
            let _worker = self.workers.acquire().await.unwrap();
            tokio::time::sleep(WORK).await;
        }
        // A caller can choose the response's code and its Retry-After.
        let mut response = Response::builder();
        if let Some(status) = request.headers().get("x-status") {
            response = response.status(status.as_bytes());
        }
        if let Some(retry_after) = request.headers().get("x-retry-after") {
            response = response.header("retry-after", retry_after);
        }
        Ok(response
            .header("content-type", "text/plain")
            .header("x-tokens", "42")
            .body("served".into())
            .unwrap())
    }
}
