//! Sends each of one thread's requests to the node that has its slot.

use std::{
    ops::RangeInclusive,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    deployment::{Deployment, topology::Topology},
    node::{Node, pipeline::Redirect, request::Request},
    settings::url::Address,
};
use crate::store::{
    Cause,
    batcher::{Breaker, Request as _},
};

/// Limits redirections, since nodes that disagree about a slot would pass a request back and forth.
const MAX_HOPS: u8 = 16;

pub struct Router {
    deployment: Arc<Deployment>,
    routes: Mutex<Routes>,
    weak_self: Weak<Self>,
}

#[derive(Default)]
struct Routes {
    ranges: Vec<(RangeInclusive<u16>, Arc<Node>)>,
    /// Includes the nodes that redirections have named since the topology last changed.
    nodes: HashMap<Address, Arc<Node>>,
}

impl Routes {
    fn node_of(&self, slot: u16) -> Option<&Arc<Node>> {
        let index = self.ranges.partition_point(|(slots, _)| *slots.end() < slot);
        self.ranges.get(index).filter(|(slots, _)| slots.contains(&slot)).map(|(_, node)| node)
    }

    fn group_of(&self, slot: u16) -> u16 {
        let Some(owner) = self.node_of(slot).filter(|node| node.allows_multi_slot()) else {
            return slot;
        };
        let first = self.ranges.iter().find(|(_, node)| Arc::ptr_eq(node, owner));
        first.map_or(slot, |(slots, _)| *slots.start())
    }
}

impl Router {
    pub fn start(deployment: Arc<Deployment>) -> Arc<Self> {
        let mut topology = deployment.topology.subscribe();
        let router = Arc::new_cyclic(|weak_self| Self {
            deployment,
            routes: Mutex::default(),
            weak_self: weak_self.clone(),
        });
        router.follow(&topology.borrow_and_update());
        let weak_self = router.weak_self.clone();
        tokio::spawn(async move {
            while topology.changed().await.is_ok()
                && let Some(router) = weak_self.upgrade()
            {
                router.follow(&topology.borrow_and_update());
            }
        });
        router
    }

    pub fn submit(&self, request: Request) {
        match self.routes.lock().node_of(request.slot) {
            Some(node) => node.batcher.submit(request),
            None => request.fail(Cause::Unavailable.not_run()),
        }
    }

    /// Slots for which this returns the same value can share a script. The value is the node's first slot if
    /// the node allows multi-slot scripts, and otherwise the slot itself.
    pub fn group_of(&self, slot: u16) -> u16 {
        self.routes.lock().group_of(slot)
    }

    pub fn breaker(&self, slot: u16) -> Option<Arc<Breaker>> {
        self.routes.lock().node_of(slot).map(|node| node.batcher.breaker().clone())
    }

    /// Returns at least one slot of each node.
    pub fn slot_of_each_node(&self) -> Vec<u16> {
        self.routes.lock().ranges.iter().map(|(slots, _)| *slots.start()).collect()
    }

    fn reroute(&self, mut request: Request, redirect: Redirect) {
        request.hops += 1;
        match redirect {
            _ if request.hops > MAX_HOPS => request.fail(Cause::Unavailable.not_run()),
            Redirect::Home => self.submit(request),
            Redirect::To(address) => {
                self.node(&mut self.routes.lock(), &address).batcher.submit(request)
            }
        }
    }

    fn follow(&self, topology: &Topology) {
        let (mut routes, addresses) = (self.routes.lock(), topology.nodes());
        routes.nodes.retain(|address, _| addresses.contains(address));
        let ranges = topology
            .ranges
            .iter()
            .map(|(slots, address)| (slots.clone(), self.node(&mut routes, address)));
        routes.ranges = ranges.collect();
    }

    fn node(&self, routes: &mut Routes, address: &Address) -> Arc<Node> {
        let start = || {
            let weak_self = self.weak_self.clone();
            let reroute = move |request, redirect| {
                if let Some(router) = weak_self.upgrade() {
                    router.reroute(request, redirect);
                }
            };
            Node::start(self.deployment.clone(), address.clone(), Box::new(reroute))
        };
        routes.nodes.retain(|_, node| !node.batcher.has_ended());
        routes.nodes.entry(address.clone()).or_insert_with(start).clone()
    }
}
