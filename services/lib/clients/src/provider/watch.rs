//! A provider's watches, held to limits so that no provider can exhaust a service's memory.

use std::{collections::HashMap, marker::PhantomData, time::Duration};

use farnode_proto::provider::{
    Node, ObjectStatus, PodStatus, WatchNodesResponse, WatchObjectsResponse, WatchPodsResponse,
};
use futures::TryStreamExt;
use tokio::time::timeout;
use tonic::Status;

use super::wire::{self, Messages};

/// The most memory that the items of one watch may take once decoded.
const MAX_LISTED_MIB: usize = 512;

/// The longest key. No name or UID is this long. Keys need their own limit, because that of a
/// removed item is kept for a while and does not count towards [`MAX_LISTED_MIB`].
const MAX_KEY_BYTES: usize = 1024;

const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(120);

/// Opens a watch and reads its snapshot. It fails as [`Watch`] does, and with DEADLINE_EXCEEDED if
/// the two take more than two minutes.
pub async fn snapshot<P: WatchMessage>(
    opening: impl Future<Output = Result<Watch<P>, Status>>,
) -> Result<(Watch<P>, Entries<P::Item>), Status> {
    let read = async {
        let mut watch = opening.await?;
        let entries = watch.snapshot().await?;
        Ok((watch, entries))
    };
    match timeout(SNAPSHOT_TIMEOUT, read).await {
        Ok(outcome) => outcome,
        Err(_) => Err(Status::deadline_exceeded("its snapshot never ended")),
    }
}

/// A message of a provider's watch.
pub trait WatchMessage: prost::Message + Default {
    /// What the watch lists: a node, or the status of a pod or of an object.
    type Item: prost::Message;

    /// The most items that a provider may have.
    const LIMIT: usize;

    /// The item's name, UID or key, by which a later message replaces or removes it.
    fn key(item: &Self::Item) -> &str;

    /// The changed items, the removed keys, and whether this message ends the snapshot.
    fn into_parts(self) -> (Vec<Self::Item>, Vec<String>, bool);
}

impl WatchMessage for WatchNodesResponse {
    type Item = Node;
    const LIMIT: usize = 10_000;

    fn key(node: &Node) -> &str {
        &node.name
    }

    fn into_parts(self) -> (Vec<Node>, Vec<String>, bool) {
        (self.nodes, self.withdrawn, self.snapshot_complete)
    }
}

impl WatchMessage for WatchPodsResponse {
    type Item = PodStatus;
    const LIMIT: usize = 200_000;

    fn key(pod: &PodStatus) -> &str {
        &pod.uid
    }

    fn into_parts(self) -> (Vec<PodStatus>, Vec<String>, bool) {
        (self.pods, self.removed, self.snapshot_complete)
    }
}

impl WatchMessage for WatchObjectsResponse {
    type Item = ObjectStatus;
    const LIMIT: usize = 200_000;

    fn key(object: &ObjectStatus) -> &str {
        &object.key
    }

    fn into_parts(self) -> (Vec<ObjectStatus>, Vec<String>, bool) {
        (self.objects, self.removed, self.snapshot_complete)
    }
}

/// The newest state of some keys; `None` for one that was removed.
pub type Entries<T> = HashMap<String, Option<T>>;

/// A provider's watch: first [`Watch::snapshot`], then [`Watch::changes`]. Drop it after any error.
///
/// Beside the provider's own errors, it fails with UNAVAILABLE if the stream ends, INTERNAL if a
/// message is malformed, and RESOURCE_EXHAUSTED if the provider lists too much.
pub struct Watch<P> {
    messages: Messages,
    /// The estimated size of each item that the provider lists now.
    sizes: HashMap<String, usize>,
    /// The sum of `sizes`.
    total_bytes: usize,
    message_type: PhantomData<P>,
}

impl<P: WatchMessage> Watch<P> {
    pub(super) fn new(messages: Messages) -> Self {
        Self {
            messages,
            sizes: HashMap::new(),
            total_bytes: 0,
            message_type: PhantomData,
        }
    }

    /// Everything up to the end of the snapshot, with no deadline. It is not safe to cancel.
    pub async fn snapshot(&mut self) -> Result<Entries<P::Item>, Status> {
        let mut entries = Entries::new();
        while !self.read_into(&mut entries).await? {}
        Ok(entries)
    }

    /// The next message's changes. Safe to cancel.
    pub async fn changes(&mut self) -> Result<Entries<P::Item>, Status> {
        let mut entries = Entries::new();
        self.read_into(&mut entries).await?;
        Ok(entries)
    }

    /// Adds the next message to `entries`, and returns whether it ends the snapshot.
    async fn read_into(&mut self, entries: &mut Entries<P::Item>) -> Result<bool, Status> {
        let encoded = self.messages.try_next().await?;
        let encoded = encoded.ok_or_else(|| Status::unavailable("the provider ended its watch"))?;
        let sizes = wire::item_sizes(&encoded)?;
        let message = P::decode(encoded).map_err(|error| Status::internal(error.to_string()))?;
        let (items, removed, ends_snapshot) = message.into_parts();

        let mut keys = items
            .iter()
            .map(P::key)
            .chain(removed.iter().map(String::as_str));
        if keys.any(|key| key.len() > MAX_KEY_BYTES) {
            return Err(too_much(&format!(
                "a name or UID of more than {MAX_KEY_BYTES} bytes"
            )));
        }

        for (item, size) in items.into_iter().zip(sizes) {
            let key = P::key(&item).to_owned();
            let old_size = self.sizes.insert(key.clone(), size).unwrap_or_default();
            self.total_bytes = self.total_bytes + size - old_size;
            entries.insert(key, Some(item));
        }
        for key in removed {
            self.total_bytes -= self.sizes.remove(&key).unwrap_or_default();
            entries.insert(key, None);
        }

        // `entries` also holds removals, of which an endless snapshot could send any number.
        if self.sizes.len().max(entries.len()) > P::LIMIT {
            return Err(too_much(&format!("more than {} items", P::LIMIT)));
        }
        if self.total_bytes > MAX_LISTED_MIB << 20 {
            return Err(too_much(&format!("more than {MAX_LISTED_MIB} MiB")));
        }
        Ok(ends_snapshot)
    }
}

fn too_much(what: &str) -> Status {
    Status::resource_exhausted(format!("the provider lists {what}"))
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    fn watch<P: WatchMessage + 'static>(
        pages: impl Iterator<Item = P> + Send + 'static,
    ) -> Watch<P> {
        Watch::new(
            stream::iter(pages.map(|page| Ok(page.encode_to_vec().into())))
                .chain(stream::pending())
                .boxed(),
        )
    }

    /// Why a snapshot that begins with these pages fails.
    async fn failure<P: WatchMessage + 'static>(
        pages: impl Iterator<Item = P> + Send + 'static,
    ) -> String {
        snapshot(async { Ok(watch(pages)) })
            .await
            .err()
            .unwrap()
            .message()
            .to_owned()
    }

    fn pods(pods: impl IntoIterator<Item = PodStatus>) -> WatchPodsResponse {
        WatchPodsResponse {
            pods: pods.into_iter().collect(),
            ..Default::default()
        }
    }

    fn pod(uid: impl ToString) -> PodStatus {
        PodStatus {
            uid: uid.to_string(),
            ..Default::default()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn items_are_limited_and_a_snapshot_has_two_minutes() {
        let node = |number: usize| Node {
            name: number.to_string(),
            ..Default::default()
        };
        let nodes = |count| WatchNodesResponse {
            nodes: (0..count).map(node).collect(),
            ..Default::default()
        };
        let began = tokio::time::Instant::now();
        assert_eq!(
            failure([nodes(10_000)].into_iter()).await,
            "its snapshot never ended"
        );
        assert_eq!(began.elapsed(), Duration::from_secs(120));
        assert!(
            failure([nodes(10_001)].into_iter())
                .await
                .contains("more than 10000 items")
        );
        assert!(
            failure([pods((0..200_001).map(pod))].into_iter())
                .await
                .contains("more than 200000 items")
        );
        let removals = (0..200_001).map(|number: u32| number.to_string()).collect();
        let objects = WatchObjectsResponse {
            removed: removals,
            ..Default::default()
        };
        assert!(
            failure([objects].into_iter())
                .await
                .contains("more than 200000 items")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_what_is_still_listed_counts_towards_the_size() {
        let fat = |uid| {
            pods([PodStatus {
                message: "?".repeat(15 << 20),
                ..pod(uid)
            }])
        };
        let replacing = move |uid: i32| WatchPodsResponse {
            removed: vec![(uid - 1).to_string()],
            ..fat(uid)
        };
        let mut watch = watch((0..40).map(replacing).chain((40..).map(fat)));
        for _ in 0..40 + 33 {
            watch.changes().await.unwrap();
        }
        assert!(
            watch
                .changes()
                .await
                .unwrap_err()
                .message()
                .contains("more than 512 MiB")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn neither_long_keys_nor_empty_entries_get_around_the_size() {
        let uid = "u".repeat(1025);
        let hidden = WatchPodsResponse {
            removed: vec![uid.clone()],
            ..pods([pod(uid)])
        };
        assert!(
            failure([hidden].into_iter())
                .await
                .contains("more than 1024 bytes")
        );
        let hollow = |uid, count| {
            pods([PodStatus {
                containers: vec![Default::default(); count],
                ..pod(uid)
            }])
        };
        assert!(
            failure([hollow(0, 500_001)].into_iter())
                .await
                .contains("more than 500000 entries")
        );
        assert!(
            failure((0..6).map(move |uid| hollow(uid, 400_000)))
                .await
                .contains("more than 512 MiB")
        );
    }
}
