//! The rules that make mutations safe to repeat, reorder and abandon.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use farnode_proto::{object::Key, provider::*, time};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use crate::{Backend, Ledger, Part};

const TOMBSTONE_LIFE: Duration = Duration::from_secs(600);

pub struct Provider {
    pub ledger: Ledger,
    pub backend: Arc<dyn Backend>,
    fence: AtomicU64,
    tombstones: Mutex<Tombstones>,
    turns: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Provider {
    pub fn new(ledger: Ledger, backend: Arc<dyn Backend>) -> Self {
        Self {
            ledger,
            backend,
            fence: AtomicU64::new(0),
            tombstones: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    pub async fn apply(&self, request: ApplyPodRequest) -> Result<ApplyPodResponse, Status> {
        let pod = request
            .pod
            .ok_or_else(|| Status::invalid_argument("pod is required"))?;
        let revision = request.revision.filter(|revision| revision.number > 0);
        let revision =
            revision.ok_or_else(|| Status::invalid_argument("revision.number is required"))?;
        if [&pod.namespace, &pod.name, &pod.node_name]
            .iter()
            .any(|field| field.is_empty())
            || pod.containers.is_empty()
        {
            return Err(Status::invalid_argument(
                "a pod needs a namespace, a name, a node name and a container",
            ));
        }
        let uid = pod.uid.clone();
        let apply = async {
            self.backend.loaded(Part::Pods).await?;
            match self.ledger.pod(&uid) {
                Some(held)
                    if held
                        .status()
                        .revision
                        .is_some_and(|held| held.number >= revision.number) => {}
                Some(held) => {
                    self.backend.update(pod, &revision).await?;
                    held.report(|status| status.revision = Some(revision));
                }
                None if self.tombstones.lock().covers(&uid) => {
                    return Err(Status::failed_precondition("this pod was already stopped"));
                }
                None => {
                    let reporter = self.ledger.draft(&pod, revision.clone());
                    self.backend.start(pod, &revision, reporter.clone()).await?;
                    self.ledger.publish(&reporter);
                    tracing::debug!("took the pod on");
                }
            }
            Ok(ApplyPodResponse {})
        };
        self.in_turn(&uid, request.fencing_token, apply).await
    }

    pub async fn stop(&self, request: StopPodRequest) -> Result<StopPodResponse, Status> {
        let stop = async {
            let unknown = !self.bury(&request.uid).await?;
            if !unknown && !request.tombstone_only {
                self.backend
                    .stop(&request.uid, time::to_duration(request.grace_period))
                    .await?;
            }
            Ok(StopPodResponse { unknown })
        };
        self.in_turn(&request.uid, request.fencing_token, stop)
            .await
    }

    pub async fn remove(&self, request: RemovePodRequest) -> Result<RemovePodResponse, Status> {
        let remove = async {
            if self.bury(&request.uid).await? {
                self.backend.remove(&request.uid).await?;
                self.ledger.forget(&request.uid);
            }
            Ok(RemovePodResponse {})
        };
        self.in_turn(&request.uid, request.fencing_token, remove)
            .await
    }

    /// Leaves a tombstone, and says whether the pod is held.
    async fn bury(&self, uid: &str) -> Result<bool, Status> {
        self.tombstones.lock().add(uid);
        self.backend.loaded(Part::Pods).await?;
        if self.ledger.pod(uid).is_none() {
            self.backend.settle(uid).await?;
        }
        Ok(self.ledger.pod(uid).is_some())
    }

    pub async fn apply_object(
        &self,
        request: ApplyObjectRequest,
    ) -> Result<ApplyObjectResponse, Status> {
        let (text, token, key) = (
            request.key.clone(),
            request.fencing_token,
            self.object_key(&request.key).await?,
        );
        self.in_turn(&text, token, self.backend.apply_object(key, request))
            .await
            .map(|()| ApplyObjectResponse {})
    }

    pub async fn delete_object(
        &self,
        request: DeleteObjectRequest,
    ) -> Result<DeleteObjectResponse, Status> {
        let delete = self
            .backend
            .delete_object(self.object_key(&request.key).await?);
        self.in_turn(&request.key, request.fencing_token, delete)
            .await
            .map(|()| DeleteObjectResponse {})
    }

    pub async fn objects_loaded(&self) -> Result<(), Status> {
        if !self.backend.info().takes_objects() {
            return Err(Status::unimplemented("this provider takes no objects"));
        }
        self.backend.loaded(Part::Objects).await
    }

    async fn object_key(&self, text: &str) -> Result<Key, Status> {
        self.objects_loaded().await?;
        let key: Key = text.parse().map_err(Status::invalid_argument)?;
        if !self.backend.info().can(key.kind.capability()) {
            return Err(Status::unimplemented(format!(
                "this provider takes no {}",
                key.kind
            )));
        }
        Ok(key)
    }

    /// Runs a mutation after those before it for the same UID or key, unless a newer leader has been seen by then.
    async fn in_turn<R>(
        &self,
        uid: &str,
        token: u64,
        mutation: impl Future<Output = Result<R, Status>>,
    ) -> Result<R, Status> {
        if uid.is_empty() {
            return Err(Status::invalid_argument("the pod's UID is required"));
        }
        self.fence.fetch_max(token, Ordering::SeqCst);
        let turn = self.turns.lock().entry(uid.to_owned()).or_default().clone();
        let held = turn.lock_owned().await;
        let result = match self.fence.load(Ordering::SeqCst) {
            newest if token != 0 && token < newest => Err(Status::aborted(format!(
                "fencing token {token} is stale: {newest} has been seen"
            ))),
            _ => mutation.await,
        };
        let mut turns = self.turns.lock();
        drop(held);
        if turns
            .get(uid)
            .is_some_and(|turn| Arc::strong_count(turn) == 1)
        {
            turns.remove(uid);
        }
        result
    }
}

#[derive(Default)]
struct Tombstones {
    expiry: HashMap<String, Instant>,
    oldest_first: VecDeque<(Instant, String)>,
}

impl Tombstones {
    fn add(&mut self, uid: &str) {
        let now = Instant::now();
        while let Some((expiry, uid)) = self.oldest_first.pop_front_if(|(expiry, _)| *expiry <= now)
        {
            if self.expiry.get(&uid) == Some(&expiry) {
                self.expiry.remove(&uid);
            }
        }
        self.expiry.insert(uid.to_owned(), now + TOMBSTONE_LIFE);
        self.oldest_first
            .push_back((now + TOMBSTONE_LIFE, uid.to_owned()));
    }

    fn covers(&self, uid: &str) -> bool {
        self.expiry
            .get(uid)
            .is_some_and(|expiry| *expiry > Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::Reporter;

    #[derive(Default)]
    struct Calls(Mutex<Vec<String>>);

    impl crate::streams::Streams for Calls {}

    #[crate::async_trait]
    impl Backend for Calls {
        fn info(&self) -> GetInfoResponse {
            GetInfoResponse::default()
        }
        async fn start(&self, pod: Pod, _: &Revision, _: Reporter) -> Result<(), Status> {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.0.lock().push(format!("start {}", pod.uid));
            if pod.uid == "bad" {
                Err(Status::invalid_argument("no"))
            } else {
                Ok(())
            }
        }
        async fn update(&self, _: Pod, revision: &Revision) -> Result<(), Status> {
            self.0.lock().push(format!("update {}", revision.number));
            Ok(())
        }
        async fn stop(&self, uid: &str, _: Duration) -> Result<(), Status> {
            self.0.lock().push(format!("stop {uid}"));
            Ok(())
        }
        async fn remove(&self, uid: &str) -> Result<(), Status> {
            self.0.lock().push(format!("remove {uid}"));
            Ok(())
        }
    }

    fn provider() -> (Provider, Arc<Calls>) {
        let calls = Arc::new(Calls::default());
        (Provider::new(Ledger::default(), calls.clone()), calls)
    }

    async fn apply(provider: &Provider, uid: &str, number: u64, fencing_token: u64) -> Code {
        let (namespace, name, node_name) = ("ns".into(), "same".into(), "node".into());
        let containers = vec![Container::default()];
        let pod = Some(Pod {
            uid: uid.into(),
            namespace,
            name,
            node_name,
            containers,
            ..Default::default()
        });
        let request = ApplyPodRequest {
            pod,
            revision: Some(Revision {
                number,
                ..Default::default()
            }),
            fencing_token,
        };
        provider
            .apply(request)
            .await
            .map_or_else(|status| status.code(), |_| Code::Ok)
    }

    #[tokio::test(start_paused = true)]
    async fn repeated_and_outdated_applies_do_not_reach_the_back_end() {
        let (provider, calls) = provider();
        tokio::join!(apply(&provider, "a", 1, 0), apply(&provider, "a", 1, 0));
        for number in [3, 2, 3] {
            assert_eq!(apply(&provider, "a", number, 0).await, Code::Ok);
        }
        assert_eq!(*calls.0.lock(), ["start a", "update 3"]);
        assert_eq!(
            provider
                .ledger
                .pod("a")
                .unwrap()
                .status()
                .revision
                .unwrap()
                .number,
            3
        );
        assert!(provider.turns.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_pod_is_not_listed() {
        let (provider, _) = provider();
        assert_eq!(apply(&provider, "bad", 1, 0).await, Code::InvalidArgument);
        assert!(provider.ledger.pods.select(|_| true).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_apply_revives_nothing_for_ten_minutes() {
        let (provider, calls) = provider();
        assert!(
            provider
                .stop(StopPodRequest {
                    uid: "a".into(),
                    ..Default::default()
                })
                .await
                .unwrap()
                .unknown
        );
        apply(&provider, "b", 1, 0).await;
        provider
            .remove(RemovePodRequest {
                uid: "b".into(),
                ..Default::default()
            })
            .await
            .unwrap();
        tokio::time::advance(Duration::from_secs(590)).await;
        assert_eq!(apply(&provider, "a", 1, 0).await, Code::FailedPrecondition);
        assert_eq!(apply(&provider, "b", 2, 0).await, Code::FailedPrecondition);
        assert_eq!(*calls.0.lock(), ["start b", "remove b"]);
        tokio::time::advance(Duration::from_secs(20)).await;
        assert_eq!(apply(&provider, "a", 1, 0).await, Code::Ok);
    }

    #[tokio::test(start_paused = true)]
    async fn a_bare_tombstone_waits_for_a_start_and_spares_its_pod() {
        let (provider, calls) = provider();
        let bury = |uid: &str| {
            provider.stop(StopPodRequest {
                uid: uid.into(),
                tombstone_only: true,
                ..Default::default()
            })
        };
        let (_, held, other) = tokio::join!(apply(&provider, "a", 1, 0), bury("a"), bury("b"));
        assert!(!held.unwrap().unknown && other.unwrap().unknown);
        assert_eq!(apply(&provider, "a", 2, 0).await, Code::Ok);
        assert_eq!(apply(&provider, "b", 1, 0).await, Code::FailedPrecondition);
        assert_eq!(*calls.0.lock(), ["start a", "update 2"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stale_fencing_token_is_refused_and_zero_never_is() {
        let (provider, _) = provider();
        assert_eq!(apply(&provider, "a", 1, 5).await, Code::Ok);
        assert_eq!(apply(&provider, "b", 1, 4).await, Code::Aborted);
        assert_eq!(apply(&provider, "b", 1, 0).await, Code::Ok);
    }
}
