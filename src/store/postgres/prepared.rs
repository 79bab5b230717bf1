//! Prepared statements, for a connection that has a session of its own. A transaction pooler would lose them.
//!
//! Parsing and planning are most of what a small transaction costs the database. At 2,000 calls a second
//! over four replicas, preparing cuts the median latency by more than half.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    io,
    pin::Pin,
    task::{Context, Poll},
};

use anyhow::{Context as _, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::{
    Client, Error,
    tls::{ChannelBinding, TlsConnect, TlsStream},
    types::Type,
};

use super::statement::Statement;

#[derive(Default)]
pub struct Prepared(Mutex<HashMap<&'static str, tokio_postgres::Statement>>);

impl Prepared {
    /// Prepares those of the statements that may be prepared and have not been yet.
    pub async fn forms_of(
        &self,
        client: &Client,
        statements: &[Statement],
    ) -> Result<Vec<Option<tokio_postgres::Statement>>, Error> {
        let mut forms = Vec::with_capacity(statements.len());
        for statement in statements {
            if statement.may_be_prepared && !self.0.lock().contains_key(statement.sql) {
                let types: Vec<Type> =
                    statement.parameters().into_iter().map(|(_, of)| of).collect();
                let form = client.prepare_typed(statement.sql, &types).await?;
                self.0.lock().insert(statement.sql, form);
            }
            forms.push(self.0.lock().get(statement.sql).cloned());
        }
        Ok(forms)
    }
}

/// Whether the process that runs the client's queries is the one that greeted it at login. A pooler greets
/// its clients with a process id that it has made up.
pub async fn has_own_session(client: &Client) -> Result<bool> {
    // The client shows that id only in a cancel request, which ends with it and a key. This one goes nowhere.
    let mut request = Vec::new();
    client.cancel_token().cancel_query_raw(Recorder(&mut request), NoHandshake).await?;
    let [id @ .., _, _, _, _] =
        *request.last_chunk::<8>().context("a cancel request is too short")?;
    let greeted_by = i32::from_be_bytes(id);
    let sql = "SELECT WHERE pg_backend_pid() = $1";
    Ok(!client.query_typed(sql, &[(&greeted_by, Type::INT4)]).await?.is_empty())
}

/// A stream that keeps what is written to it, and agrees to switch to TLS.
struct Recorder<'a>(&'a mut Vec<u8>);

struct NoHandshake;

impl<'a> TlsConnect<Recorder<'a>> for NoHandshake {
    type Stream = Recorder<'a>;
    type Error = Infallible;
    type Future = Ready<Result<Recorder<'a>, Infallible>>;

    fn connect(self, stream: Recorder<'a>) -> Self::Future {
        ready(Ok(stream))
    }
}

impl TlsStream for Recorder<'_> {
    fn channel_binding(&self) -> ChannelBinding {
        ChannelBinding::none()
    }
}

impl AsyncRead for Recorder<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context,
        answer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        answer.put_slice(b"S");
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Recorder<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
