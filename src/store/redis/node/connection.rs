//! One logged-in connection to one node.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

use anyhow::Result;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use redis::{
    AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisResult, Value,
    aio::MultiplexedConnection,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpStream, UnixStream},
    task::coop::unconstrained,
};

use crate::{
    net::Stream,
    store::{
        batcher::Window,
        redis::{
            RedisSettings,
            settings::url::{Address, Login},
        },
    },
    tls::read_secret,
};

/// Shorter than the time after which load balancers forget an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Connection {
    redis: MultiplexedConnection,
    /// The client's I/O future. The connection's user polls it, which saves a task switch each way.
    driver: Fuse<BoxFuture<'static, ()>>,
}

impl Connection {
    /// Connects to a node that holds budgets. The password file is read again for each connection.
    pub async fn to_node(settings: &RedisSettings, address: &Address) -> Result<Self> {
        Self::open(settings, address, &login(settings).await?, settings.url.database).await
    }

    pub async fn open(
        settings: &RedisSettings,
        address: &Address,
        login: &Login,
        database: u32,
    ) -> Result<Self> {
        let stream: Box<dyn Stream> = match address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp { host, port } => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                SockRef::from(&stream)
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
                match settings.url.tls {
                    true => Box::new(settings.tls.connect(host, stream).await?),
                    false => Box::new(stream),
                }
            }
        };
        let mut info =
            RedisConnectionInfo::default().set_skip_set_lib_name().set_db(database.into());
        if let Some(user) = &login.user {
            info = info.set_username(user).set_password("");
        }
        if let Some(password) = &login.password {
            info = info.set_password(password);
        }
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(Window::MOST_BATCHES);
        let (redis, driver) = MultiplexedConnection::new_with_config(&info, stream, config).await?;
        Ok(Self { redis, driver: driver.boxed().fuse() })
    }

    /// Sends a pipeline, and returns one reply for each command. Redis's errors are among the replies.
    pub async fn send(&mut self, pipeline: &Pipeline) -> RedisResult<Vec<Value>> {
        let mut replies = pin!(self.start(pipeline.clone()));
        poll_fn(|context| self.poll(replies.as_mut(), context)).await
    }

    /// Queues a pipeline behind those that were started before it. Wait for its replies with [`Self::poll`].
    pub fn start(&mut self, pipeline: Pipeline) -> BoxFuture<'static, RedisResult<Vec<Value>>> {
        let mut redis = self.redis.clone();
        let sending = async move { redis.send_packed_commands(&pipeline, 0, pipeline.len()).await };
        let mut replies = unconstrained(sending).boxed();
        // The first poll puts the pipeline in the client's queue, which has room for every batch in flight.
        match replies.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(replies) => std::future::ready(replies).boxed(),
            Poll::Pending => replies,
        }
    }

    /// Does the connection's I/O, and then polls a future that waits for replies.
    pub fn poll<F: Future + ?Sized>(
        &mut self,
        replies: Pin<&mut F>,
        context: &mut Context,
    ) -> Poll<F::Output> {
        let _ = self.driver.poll_unpin(context);
        replies.poll(context)
    }

    pub async fn query<T: redis::FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        let reply = self.send(redis::pipe().add_command(command.clone())).await?.pop();
        Ok(redis::from_redis_value(reply.unwrap_or(Value::Nil).extract_error()?)?)
    }

    /// Waits until the node closes the connection.
    pub async fn closed(&mut self) {
        if !self.driver.is_terminated() {
            (&mut self.driver).await;
        }
    }
}

pub async fn login(settings: &RedisSettings) -> Result<Login> {
    let mut login = settings.url.login.clone();
    if let Some(file) = settings.password_file.clone() {
        login.password = Some(tokio::task::spawn_blocking(move || read_secret(&file)).await??);
    }
    Ok(login)
}
