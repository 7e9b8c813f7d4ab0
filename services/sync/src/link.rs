//! Listens to one provider's pods.

use std::{convert::Infallible, time::Duration};

use farnode_clients::provider::{Provider, Session};
use farnode_proto::provider::Capability;
use farnode_server::text;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::{Code, Status};

use crate::world::World;

const PING_INTERVAL: Duration = Duration::from_secs(5);

/// The longest that a provider may take over its snapshot before it is asked again.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(120);

/// The shortest time between snapshots, however many pods ask for one.
const SNAPSHOT_SPACING: Duration = Duration::from_secs(1);

pub async fn follow(provider: &Provider, world: &World, deadline: Duration) {
    let serve = async |session: Session| {
        tokio::select! {
            Err(status) = watch(provider, world, &session) => status,
            status = check_alive(&session, deadline) => status,
        }
    };
    provider.keep_connected(serve, |status| world.disconnect(&provider.name, text::status(status))).await;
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
        let snapshot = async {
            let mut watch = session.watch_pods().await?;
            watch.snapshot().await.map(|pods| (watch, pods))
        };
        let late = |_| Status::deadline_exceeded("its snapshot of pods never ended");
        let (mut watch, pods) = timeout(SNAPSHOT_TIMEOUT, snapshot).await.map_err(late).flatten()?;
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
