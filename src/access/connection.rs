//! Finds the rights of each call on a connection. Its calls mostly have the same, so the latest are kept.

use std::sync::Arc;

use arc_swap::ArcSwap;
use constant_time_eq::constant_time_eq;
use http::{Request, header::AUTHORIZATION};
use parking_lot::Mutex;

use super::{Callers, Rights};
use crate::tls::PeerNames;

/// Whom a listener lets in.
#[derive(Clone)]
pub enum Access {
    Everyone,
    /// A plain listener, beside others that ask for a certificate.
    Nobody,
    Callers(Arc<ArcSwap<Callers>>),
}

pub struct ConnectionAccess {
    access: Access,
    names: PeerNames,
    latest: Mutex<Option<Latest>>,
}

struct Latest {
    callers: Arc<Callers>,
    authorization: Vec<u8>,
    rights: Arc<Rights>,
}

impl ConnectionAccess {
    pub fn new(access: Access, names: PeerNames) -> Self {
        Self { access, names, latest: Mutex::default() }
    }

    /// Adds the caller's `Arc<Rights>` to the request's extensions, unless everyone may do everything.
    pub fn add_rights<B>(&self, request: &mut Request<B>) {
        let rights = match &self.access {
            Access::Everyone => return,
            Access::Nobody => {
                let caller = "no certificate, which --tls-client-ca-file asks for,".to_owned();
                Arc::new(Rights { caller, grants: Vec::new() })
            }
            Access::Callers(callers) => self.rights_of(&callers.load(), request),
        };
        request.extensions_mut().insert(rights);
    }

    fn rights_of<B>(&self, callers: &Arc<Callers>, request: &Request<B>) -> Arc<Rights> {
        let header = callers.has_tokens().then(|| request.headers().get(AUTHORIZATION)).flatten();
        let (authorization, mut latest) =
            (header.map_or(&[][..], |value| value.as_bytes()), self.latest.lock());
        // A proxy's connection carries many users' headers, so one must learn nothing of another's from the timing.
        let is_same = |latest: &&Latest| {
            Arc::ptr_eq(&latest.callers, callers)
                && constant_time_eq(&latest.authorization, authorization)
        };
        if let Some(latest) = latest.as_ref().filter(is_same) {
            return latest.rights.clone();
        }
        let rights = Arc::new(callers.rights_of(&self.names, bearer_token(authorization)));
        *latest = Some(Latest {
            callers: callers.clone(),
            authorization: authorization.to_vec(),
            rights: rights.clone(),
        });
        rights
    }
}

fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}
