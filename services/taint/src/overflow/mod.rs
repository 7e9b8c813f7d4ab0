//! Overflow: a pod that finds no room at home is *granted* a provider, by a toleration of that
//! provider's taint. The scheduler does the rest. *Home* is where the pod can run without one.
//!
//! ```text
//! cache:      Namespaces, unscheduled pods,   ─┐          ┌─▶ plan ─▶ granter ─▶ patches
//!             claims, the providers' pods      ├─▶ index ─┤
//! API server: the pods that have a grant ──────┘          └─▶ returner ─▶ evictions
//! ```
//!
//! The marks on granted pods are the only lasting state. They are watched at the API server, since
//! a cache that is behind would let a new leader grant more than a namespace's limit.

// Pure.
mod avoidance;
mod claims;
mod fit;
mod grant;
mod index;
mod neighbours;
mod placeholder;
mod plan;
mod pods;
pub mod policy;
pub mod report;
mod reservation;

// What the leader does.
mod announcer;
mod follow;
mod granter;
mod metrics;
mod placeholder_api;
mod returner;

pub mod flags;

use std::sync::Arc;

use farnode_kube::events::Recorder;
use farnode_server::Address;
use kube::Client;

use self::{
    announcer::OverflowAnnouncer, flags::OverflowArgs, follow::OverflowWatches, granter::Granter,
    placeholder_api::PlaceholderApi, returner::Returner,
};
use crate::{eviction::Evictor, nodes::ClusterNodes};

/// All that overflow works with.
pub struct Overflow<'a> {
    pub args: &'a OverflowArgs,
    /// The leader's client. It must not retry, or a refusal could hide an attempt that succeeded.
    pub client: Client,
    /// The namespace that this service runs in.
    pub namespace: &'a str,
    pub cache: &'a Address,
    pub nodes: Arc<ClusterNodes>,
    pub evictor: Arc<Evictor>,
    pub events: Recorder,
}

impl Overflow<'_> {
    /// Runs until dropped, or returns at once if overflow is off.
    pub async fn run(&self) {
        let args = self.args;
        if !args.overflow {
            return;
        }
        let watches = OverflowWatches::new(args.providers(), args.overflow_backoff);
        let granter = Granter {
            watches: &watches,
            client: &self.client,
            nodes: &self.nodes,
            announcer: OverflowAnnouncer::new(&self.events),
            evictor: &self.evictor,
        };
        let returner = Returner {
            watches: &watches,
            client: &self.client,
            nodes: &self.nodes,
            events: &self.events,
            evictor: &self.evictor,
            placeholders: PlaceholderApi {
                client: &self.client,
                namespace: args
                    .placeholder_namespace
                    .as_deref()
                    .unwrap_or(self.namespace),
                class: &args.placeholder_class,
                account: &args.placeholder_account,
            },
            backoff: args.overflow_backoff,
        };
        tokio::join!(
            Box::pin(watches.run(self.cache, &self.client)),
            granter.run(),
            Box::pin(returner.run())
        );
    }
}
