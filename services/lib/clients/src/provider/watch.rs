//! A provider's watches, held to limits so that no provider can exhaust a service's memory.

use std::{collections::HashMap, marker::PhantomData, time::Duration};

use farnode_proto::provider::{
    Node, ObjectStatus, PodStatus, WatchNodesResponse, WatchObjectsResponse, WatchPodsResponse,
};
use futures::TryStreamExt;
use tonic::Status;

use super::wire::{self, Messages};

/// The most that the items of one watch may take, decoded.
const MAX_LISTED_MIB: usize = 512;

/// No name or UID is this long, and even a removal's key is kept for a while.
const MAX_KEY_BYTES: usize = 1024;

/// Opens a watch and reads its snapshot, which a provider may take two minutes over.
pub async fn snapshot<P: Page>(
    opening: impl Future<Output = Result<Watch<P>, Status>>,
) -> Result<(Watch<P>, Entries<P::Item>), Status> {
    let read = async {
        let mut watch = opening.await?;
        watch.snapshot().await.map(|entries| (watch, entries))
    };
    let late = |_| Status::deadline_exceeded("its snapshot never ended");
    tokio::time::timeout(Duration::from_secs(120), read)
        .await
        .map_err(late)
        .flatten()
}

/// A message of a provider's watch.
pub trait Page: prost::Message + Default {
    type Item: prost::Message;
    /// The most items that a provider may have.
    const LIMIT: usize;

    fn key(item: &Self::Item) -> &str;

    /// The changed items, the removed keys, and the snapshot marker.
    fn into_parts(self) -> (Vec<Self::Item>, Vec<String>, bool);
}

impl Page for WatchNodesResponse {
    type Item = Node;
    const LIMIT: usize = 10_000;

    fn key(node: &Node) -> &str {
        &node.name
    }

    fn into_parts(self) -> (Vec<Node>, Vec<String>, bool) {
        (self.nodes, self.withdrawn, self.snapshot_complete)
    }
}

impl Page for WatchPodsResponse {
    type Item = PodStatus;
    const LIMIT: usize = 200_000;

    fn key(pod: &PodStatus) -> &str {
        &pod.uid
    }

    fn into_parts(self) -> (Vec<PodStatus>, Vec<String>, bool) {
        (self.pods, self.removed, self.snapshot_complete)
    }
}

impl Page for WatchObjectsResponse {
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

/// A provider's watch: first [`Watch::snapshot`], then [`Watch::changes`].
pub struct Watch<P> {
    messages: Messages,
    /// The size of each item that the provider lists, and their sum.
    present: HashMap<String, usize>,
    bytes: usize,
    page: PhantomData<P>,
}

impl<P: Page> Watch<P> {
    pub(super) fn new(messages: Messages) -> Self {
        Self {
            messages,
            present: HashMap::new(),
            bytes: 0,
            page: PhantomData,
        }
    }

    /// Everything up to the snapshot's marker.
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

    async fn read_into(&mut self, entries: &mut Entries<P::Item>) -> Result<bool, Status> {
        let message = self.messages.try_next().await?;
        let message = message.ok_or_else(|| Status::unavailable("the provider ended its watch"))?;
        let sizes = wire::item_sizes(&message)?;
        let page = P::decode(message).map_err(|error| Status::internal(error.to_string()))?;
        let (items, removed, complete) = page.into_parts();
        let too_much = |what: String| {
            Err(Status::resource_exhausted(format!(
                "the provider lists {what}"
            )))
        };
        if items
            .iter()
            .map(P::key)
            .chain(removed.iter().map(String::as_str))
            .any(|key| key.len() > MAX_KEY_BYTES)
        {
            return too_much(format!("a name or UID of more than {MAX_KEY_BYTES} bytes"));
        }
        for (item, size) in items.into_iter().zip(sizes) {
            self.bytes = self.bytes + size
                - self
                    .present
                    .insert(P::key(&item).to_owned(), size)
                    .unwrap_or_default();
            entries.insert(P::key(&item).to_owned(), Some(item));
        }
        for key in removed {
            self.bytes -= self.present.remove(&key).unwrap_or_default();
            entries.insert(key, None);
        }
        if self.present.len().max(entries.len()) > P::LIMIT {
            return too_much(format!("more than {} items", P::LIMIT));
        }
        if self.bytes > MAX_LISTED_MIB << 20 {
            return too_much(format!("more than {MAX_LISTED_MIB} MiB"));
        }
        Ok(complete)
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    fn watch<P: Page + 'static>(pages: impl Iterator<Item = P> + Send + 'static) -> Watch<P> {
        Watch::new(
            stream::iter(pages.map(|page| Ok(page.encode_to_vec().into())))
                .chain(stream::pending())
                .boxed(),
        )
    }

    /// Why a snapshot that begins with these pages fails.
    async fn failure<P: Page + 'static>(pages: impl Iterator<Item = P> + Send + 'static) -> String {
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
