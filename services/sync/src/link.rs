//! Listens to one provider's pods and objects.

use std::{convert::Infallible, time::Duration};

use farnode_clients::provider::{self, Provider, Session};
use farnode_proto::provider::Capability;
use farnode_server::text;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Status};

use crate::{mirror::Mirror, world::World};

const PING_INTERVAL: Duration = Duration::from_secs(5);

/// The shortest time between snapshots, however many pods ask for one.
const SNAPSHOT_SPACING: Duration = Duration::from_secs(1);

pub async fn follow(provider: &Provider, cluster_id: &str, world: &World, mirror: &Mirror, deadline: Duration) {
    let serve = async |session: Session| {
        tokio::select! {
            Err(status) = watch(provider, world, &session) => status,
            Err(status) = mirror.follow(&session) => status,
            status = check_alive(&session, deadline) => status,
        }
    };
    let lost = |status: &Status| {
        mirror.disconnect();
        world.disconnect(&provider.name, text::status(status));
    };
    provider.keep_connected(cluster_id, serve, lost).await;
}

async fn watch(provider: &Provider, world: &World, session: &Session) -> Result<Infallible, Status> {
    if !session.info.can(Capability::Pods) {
        world.connect(&provider.name, session.clone(), Instant::now(), Default::default());
        // Its watch of nodes is the only stream whose end shows that it has restarted.
        let mut nodes = session.watch_nodes().await?;
        loop {
            nodes.changes().await?;
        }
    }
    loop {
        let begun = Instant::now();
        let (mut watch, pods) = provider::snapshot(session.watch_pods()).await?;
        tracing::info!(provider = %provider.name, pods = pods.len(), "listed the provider's pods");
        world.connect(&provider.name, session.clone(), begun, pods);

        let mut wanted = std::pin::pin!(async {
            sleep_until(begun + SNAPSHOT_SPACING).await;
            world.snapshot_wanted(&provider.name).notified().await;
        });
        loop {
            tokio::select! {
                changes = watch.changes() => world.observe(&provider.name, changes?),
                () = &mut wanted => break,
            }
        }
    }
}

/// Returns when the connection seems dead. Whether the back end is well is node-controller's concern.
async fn check_alive(session: &Session, deadline: Duration) -> Status {
    loop {
        sleep(PING_INTERVAL).await;
        if let Err(status) = session.ping(deadline).await
            && status.code() == Code::DeadlineExceeded
        {
            return status;
        }
    }
}
