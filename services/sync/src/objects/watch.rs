//! Follows the objects that a provider lists.

use std::convert::Infallible;

use farnode_clients::provider::{self, Entries, ProviderSession, WatchMessage};
use farnode_proto::provider::WatchObjectsResponse;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::table::CopyTable;

/// Keeps the table's list current for as long as the session lasts, and returns why it ended.
pub async fn follow(table: &CopyTable, session: &ProviderSession) -> Result<Infallible, Status> {
    if !session.info.takes_objects() {
        table.replace_listed(session, Entries::new());
        return std::future::pending().await;
    }

    loop {
        let (mut watch, objects) = provider::snapshot(session.watch_objects()).await?;
        tracing::debug!(
            provider = %table.provider,
            objects = objects.len(),
            "comparing the provider's objects"
        );
        table.replace_listed(session, objects);

        let next_snapshot = Instant::now() + table.settings.resync;
        while let Ok(changes) = timeout_at(next_snapshot, watch.changes()).await {
            table.update_listed(changes?);
            table.queue.room(WatchObjectsResponse::LIMIT).await;
        }
    }
}
