//! A TCP relay to a server's gRPC listener that can lose replies.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

const DATA_FRAME: u8 = 0;

/// It runs until its test's runtime ends.
pub struct Relay {
    pub address: String,
    replies_to_lose: Arc<AtomicU32>,
}

impl Relay {
    pub async fn start(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, replies_to_lose: Arc::default() };
        let (target, replies_to_lose) = (target.to_owned(), relay.replies_to_lose.clone());
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(pass_on(near, target.clone(), replies_to_lose.clone()));
            }
        });
        relay
    }

    /// Each is lost by closing its connection, after the server has acted.
    pub fn lose(&self, replies: u32) {
        self.replies_to_lose.store(replies, SeqCst);
    }

    pub fn has_lost_all(&self) -> bool {
        self.replies_to_lose.load(SeqCst) == 0
    }
}

async fn pass_on(mut near: TcpStream, target: String, to_lose: Arc<AtomicU32>) -> io::Result<()> {
    let mut far = TcpStream::connect(target).await?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (near.split(), far.split());
    let pass_replies = async {
        loop {
            let mut header = [0; 9];
            replies.read_exact(&mut header).await?;
            let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
            let mut payload = vec![0; length as usize];
            replies.read_exact(&mut payload).await?;
            if header[3] == DATA_FRAME && to_lose.load(SeqCst) > 0 {
                to_lose.fetch_sub(1, SeqCst);
                return Ok(());
            }
            to_client.write_all(&[&header[..], &payload].concat()).await?;
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut requests, &mut to_server) => ended.map(drop),
        ended = pass_replies => ended,
    }
}
