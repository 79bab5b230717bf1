//! What Envoy's rate-limit filter adds to a request.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use anyhow::{Result, ensure};

use crate::{
    support::{
        envoy::Envoy,
        process::{free_port, now},
        upstream::Upstream,
    },
    wire::Tally,
};

const CONFIG: &str = include_str!("envoy.yaml");

pub struct EnvoyClient {
    socket: TcpStream,
    values: u32,
    _envoy: Envoy,
}

impl EnvoyClient {
    pub fn start(service: &str, values: u32) -> Result<Self> {
        let (port, upstream) = (free_port(), Upstream::start());
        let config = CONFIG
            .replace("LISTENER_PORT", &port.to_string())
            .replace("SERVICE_PORT", service.rsplit(':').next().unwrap())
            .replace("UPSTREAM_PORT", &upstream.port.to_string());
        let envoy = Envoy::run(&config, port);
        let socket = TcpStream::connect(&envoy.address)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, values, _envoy: envoy })
    }

    /// Takes turns between a limited route and a free one. The latencies are the differences between
    /// the two, rank by rank.
    pub fn run(&mut self, time: Duration) -> Result<Tally> {
        let (started, mut limited, mut free) = (now(), Vec::new(), Vec::new());
        while started.elapsed() < time {
            let user = limited.len() as u32 % self.values;
            limited.push(self.get("/limited", user)?);
            free.push(self.get("/free", user)?);
        }
        limited.sort_unstable();
        free.sort_unstable();
        let added = limited.iter().zip(free).map(|(limited, free)| limited.saturating_sub(free));
        Ok(Tally { latencies: added.collect(), ..Tally::default() })
    }

    fn get(&mut self, path: &str, user: u32) -> Result<Duration> {
        let request = format!("GET {path} HTTP/1.1\r\nhost: bench\r\nx-user: v{user}\r\n\r\n");
        let (started, mut reply, mut buffer) = (now(), Vec::new(), [0; 1024]);
        self.socket.write_all(request.as_bytes())?;
        while !reply.ends_with(b"served") {
            let length = self.socket.read(&mut buffer)?;
            reply.extend_from_slice(&buffer[..length]);
            ensure!(length > 0 && reply.starts_with(b"HTTP/1.1 200"), "a request was not served");
        }
        Ok(started.elapsed())
    }
}
