//! Sends each of one thread's jobs to the lane of the node that has its slot.

use std::{
    ops::RangeInclusive,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    deployment::Deployment, lane::Lane, request::Request, round::Redirect, topology::Topology,
    url::Address,
};
use crate::{store::Cause, time::Instant};

/// Nodes that disagree about a slot would pass a job back and forth.
const MAX_HOPS: u8 = 16;

pub struct Router {
    deployment: Arc<Deployment>,
    routes: Mutex<Routes>,
    own: Weak<Self>,
}

#[derive(Default)]
struct Routes {
    ranges: Vec<(RangeInclusive<u16>, Lane)>,
    /// Also the nodes that redirections have named since the topology last changed.
    lanes: HashMap<Address, Lane>,
}

impl Routes {
    fn lane_of(&self, slot: u16) -> Option<&Lane> {
        let index = self.ranges.partition_point(|(slots, _)| *slots.end() < slot);
        self.ranges.get(index).filter(|(slots, _)| slots.contains(&slot)).map(|(_, lane)| lane)
    }

    fn group_of(&self, slot: u16) -> u16 {
        let Some(own) = self.lane_of(slot).filter(|lane| lane.health.is_multi_slot()) else {
            return slot;
        };
        let first = self.ranges.iter().find(|(_, lane)| Arc::ptr_eq(&lane.health, &own.health));
        first.map_or(slot, |(slots, _)| *slots.start())
    }
}

impl Router {
    pub fn start(deployment: Arc<Deployment>) -> Arc<Self> {
        let mut topology = deployment.topology.subscribe();
        let router =
            Arc::new_cyclic(|own| Self { deployment, routes: Mutex::default(), own: own.clone() });
        router.follow(&topology.borrow_and_update());
        let own = router.own.clone();
        tokio::spawn(async move {
            while topology.changed().await.is_ok()
                && let Some(router) = own.upgrade()
            {
                router.follow(&topology.borrow_and_update());
            }
        });
        router
    }

    pub fn submit(&self, request: Request) {
        match self.routes.lock().lane_of(request.slot) {
            Some(lane) => lane.submit(request),
            None => request.fail(Cause::Unavailable.not_run()),
        }
    }

    /// Slots with the same answer can share a script: it is the first slot of their node, if that
    /// lets scripts span slots.
    pub fn group_of(&self, slot: u16) -> u16 {
        self.routes.lock().group_of(slot)
    }

    pub fn can_reach(&self, slot: u16) -> bool {
        self.routes.lock().lane_of(slot).is_some_and(|lane| lane.health.is_up())
    }

    pub fn timeout_cause(&self, slot: u16, asked_at: Instant) -> Cause {
        let routes = self.routes.lock();
        routes.lane_of(slot).map_or(Cause::Unavailable, |lane| lane.health.timeout_cause(asked_at))
    }

    /// One slot or more of each.
    pub fn slot_of_each_node(&self) -> Vec<u16> {
        self.routes.lock().ranges.iter().map(|(slots, _)| *slots.start()).collect()
    }

    fn reroute(&self, mut request: Request, redirect: Redirect) {
        request.hops += 1;
        match redirect {
            _ if request.hops > MAX_HOPS => request.fail(Cause::Unavailable.not_run()),
            Redirect::Home => self.submit(request),
            Redirect::To(node) => self.lane(&mut self.routes.lock(), &node).submit(request),
        }
    }

    fn follow(&self, topology: &Topology) {
        let (mut routes, nodes) = (self.routes.lock(), topology.nodes());
        routes.lanes.retain(|node, _| nodes.contains(node));
        let ranges = topology
            .ranges
            .iter()
            .map(|(slots, node)| (slots.clone(), self.lane(&mut routes, node)));
        routes.ranges = ranges.collect();
    }

    fn lane(&self, routes: &mut Routes, node: &Address) -> Lane {
        let start = || {
            let own = self.own.clone();
            let reroute = move |request, redirect| {
                if let Some(own) = own.upgrade() {
                    own.reroute(request, redirect);
                }
            };
            Lane::start(self.deployment.clone(), node.clone(), Box::new(reroute))
        };
        routes.lanes.retain(|_, lane| !lane.has_ended());
        routes.lanes.entry(node.clone()).or_insert_with(start).clone()
    }
}
