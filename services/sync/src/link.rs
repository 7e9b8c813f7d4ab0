//! Listens to one provider's pods and objects.

use std::{convert::Infallible, sync::Arc, time::Duration};

use farnode_clients::{
    provider::{self, Page, Provider, Session},
    standing, within,
};
use farnode_proto::provider::{Capability, StopPodRequest, WatchPodsResponse};
use farnode_server::text;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Status};

use crate::{mirror::Mirror, reconcile::Shared, world::World};

const PING_INTERVAL: Duration = Duration::from_secs(5);

/// The shortest time between snapshots, however many pods ask for one.
const SNAPSHOT_SPACING: Duration = Duration::from_secs(1);

pub async fn follow(
    provider: Provider,
    cluster_id: String,
    shared: Arc<Shared>,
    mirror: Arc<Mirror>,
) {
    let (provider, world, shared, mirror) = (&provider, &*shared.world, &*shared, &*mirror);
    let serve = async |session: Session| {
        if let Err(status) = raise_fence(&session, shared).await {
            return status;
        }
        tokio::select! {
            Err(status) = watch(provider, world, &session) => status,
            Err(status) = mirror.follow(&session) => status,
            status = check_alive(&session, shared.deadline) => status,
            never = count(provider, world, mirror) => match never {},
        }
    };
    let lost = |status: &Status| {
        mirror.disconnect();
        world.disconnect(&provider.name, text::status(status));
    };
    provider.keep_connected(&cluster_id, serve, lost).await;
}

/// Shows the provider our token before we read its pods, so that no call of an earlier leader can land after that.
async fn raise_fence(session: &Session, shared: &Shared) -> Result<(), Status> {
    let fencing_token = shared.term.token().await;
    if fencing_token == 0 || !session.info.can(Capability::Pods) {
        return Ok(());
    }
    // No pod has this UID, and stopping an unknown one succeeds.
    let request = StopPodRequest {
        uid: "farnode-fence".to_owned(),
        fencing_token,
        ..Default::default()
    };
    within(shared.deadline, request, |request| async {
        session.pods().stop_pod(request).await
    })
    .await
    .map(drop)
}

/// Keeps the provider's standing current. `farnode uninstall` waits for it to hold nothing.
async fn count(provider: &Provider, world: &World, mirror: &Mirror) -> Infallible {
    loop {
        if let Some(pods) = world.held_by(&provider.name) {
            standing::note_held(&provider.name, pods + mirror.copies());
            standing::note(&provider.name, Ok(()));
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn watch(
    provider: &Provider,
    world: &World,
    session: &Session,
) -> Result<Infallible, Status> {
    if !session.info.can(Capability::Pods) {
        world.connect(
            &provider.name,
            session.clone(),
            Instant::now(),
            Default::default(),
        );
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
            world
                .queue(&provider.name)
                .room(WatchPodsResponse::LIMIT)
                .await;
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
