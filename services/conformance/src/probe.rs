//! One check's connection to the provider. It notes what is sent, for the report, and what is made, to remove it.

use std::{cell::RefCell, fmt::Display, rc::Rc, time::Duration};

use farnode_clients::within;
use farnode_proto::{
    MAX_RESPONSE_BYTES,
    provider::{
        node_provider_client::NodeProviderClient, object_provider_client::ObjectProviderClient,
        pod_provider_client::PodProviderClient, stream_provider_client::StreamProviderClient, *,
    },
    time::from_duration,
};
use farnode_server::{flags, text};
use tonic::{
    Code, Request, Response, Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::{
    sample,
    target::{Made, Target, persist},
    watcher::Watcher,
};

/// Why a check ended early.
pub enum Stop {
    /// What came back, which breaks the rule.
    Got(String),
    Skip(String),
}

pub type Verdict<T = ()> = Result<T, Stop>;

/// A code as the contract spells it, such as NOT_FOUND.
fn spell(code: Code) -> String {
    let letters = format!("{code:?}");
    let words = letters.char_indices().map(|(at, c)| {
        if at > 0 && c.is_uppercase() {
            format!("_{c}")
        } else {
            c.into()
        }
    });
    words.collect::<String>().to_uppercase()
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Got(format!(
            "{}: {}",
            spell(status.code()),
            text::status(&status)
        ))
    }
}

pub fn require(holds: bool, got: impl Display) -> Verdict {
    if holds {
        Ok(())
    } else {
        Err(Stop::Got(got.to_string()))
    }
}

pub fn refused<T>(answer: Result<T, Status>, code: Code) -> Verdict {
    let got = match answer {
        Err(status) if status.code() == code => return Ok(()),
        Err(status) => format!("{} ({})", spell(status.code()), text::status(&status)),
        Ok(_) => "OK".to_owned(),
    };
    Err(Stop::Got(format!("{got}, where {} is due", spell(code))))
}

pub struct Probe {
    pub target: Rc<Target>,
    /// The check's name, which names its pods.
    pub name: String,
    channel: RefCell<Channel>,
    sent: RefCell<Vec<String>>,
    made: RefCell<Vec<Made>>,
}

impl Probe {
    pub fn new(target: Rc<Target>, name: String) -> Self {
        // It is never used: `connect` replaces it.
        let unconnected = Endpoint::from_static("http://localhost").connect_lazy();
        Self {
            target,
            name,
            channel: RefCell::new(unconnected),
            sent: RefCell::default(),
            made: RefCell::default(),
        }
    }

    /// Opens a new connection, and calls GetInfo first, as farnode does.
    pub async fn connect(&self) -> Verdict {
        self.channel.replace(
            farnode_clients::connect(&self.target.address, &self.target.args.tls_server_name)
                .await?,
        );
        self.info(&self.target.args.cluster_id).await?;
        self.sent.borrow_mut().pop();
        Ok(())
    }

    /// A second caller.
    pub async fn another(&self) -> Verdict<Self> {
        let other = Self::new(self.target.clone(), self.name.clone());
        other.connect().await.map(|()| other)
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.target.info.can(capability)
    }

    pub fn patience(&self) -> Duration {
        self.target.args.timeout
    }

    pub fn note(&self, sent: impl Display) {
        let (sent, mut all) = (sent.to_string(), self.sent.borrow_mut());
        if all.last() != Some(&sent) {
            all.push(sent);
        }
    }

    pub fn transcript(&self) -> Vec<String> {
        let sent = self.sent.borrow();
        if sent.is_empty() {
            vec!["GetInfo".to_owned()]
        } else {
            sent[sent.len().saturating_sub(8)..].to_vec()
        }
    }

    pub fn made(&self, made: Made) {
        if self.target.made.borrow_mut().insert(made.clone()) {
            self.made.borrow_mut().push(made);
        }
    }

    pub async fn tidy(&self) {
        self.target.remove(self.made.take()).await;
    }

    pub fn channel(&self) -> Channel {
        self.channel.borrow().clone()
    }

    pub fn nodes(&self) -> NodeProviderClient<Channel> {
        NodeProviderClient::new(self.channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn pods(&self) -> PodProviderClient<Channel> {
        PodProviderClient::new(self.channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn streams(&self) -> StreamProviderClient<Channel> {
        StreamProviderClient::new(self.channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn objects(&self) -> ObjectProviderClient<Channel> {
        ObjectProviderClient::new(self.channel()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub async fn call<Q, R>(
        &self,
        sent: impl Display,
        request: Q,
        call: impl AsyncFnOnce(Request<Q>) -> Result<Response<R>, Status>,
    ) -> Result<R, Status> {
        self.note(sent);
        within(self.patience(), request, |request| call(request)).await
    }

    /// Waits for something that has no deadline of its own.
    pub async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let late = |_| {
            Status::deadline_exceeded(format!("no answer within {}", flags::show(self.patience())))
        };
        tokio::time::timeout(self.patience(), work)
            .await
            .map_err(late)
            .flatten()
    }

    pub async fn info(&self, cluster_id: &str) -> Result<GetInfoResponse, Status> {
        let request = GetInfoRequest {
            cluster_id: cluster_id.to_owned(),
        };
        self.call(
            format!("GetInfo cluster_id={cluster_id:?}"),
            request,
            async |r| self.nodes().get_info(r).await,
        )
        .await
    }

    pub async fn ping(&self) -> Result<(), Status> {
        self.call("Ping", PingRequest {}, async |request| {
            self.nodes().ping(request).await
        })
        .await
        .map(drop)
    }

    pub async fn send(&self, request: ApplyPodRequest) -> Result<(), Status> {
        let ApplyPodRequest {
            pod,
            revision,
            fencing_token,
        } = &request;
        let which = pod.as_ref().map_or("no pod".to_owned(), sample::describe);
        let revision = revision.as_ref().map_or(0, |revision| revision.number);
        let sent = format!("ApplyPod {which} revision={revision} fencing_token={fencing_token}");
        pod.iter()
            .filter(|pod| !pod.uid.is_empty())
            .for_each(|pod| self.made(Made::Pod(pod.uid.clone())));
        self.call(sent, request, async |request| {
            self.pods().apply_pod(request).await
        })
        .await
        .map(drop)
    }

    /// Sends it again while the provider asks for that, as farnode does.
    pub async fn insist(&self, request: ApplyPodRequest) -> Result<(), Status> {
        let later = [
            Code::ResourceExhausted,
            Code::FailedPrecondition,
            Code::Unavailable,
            Code::DeadlineExceeded,
        ];
        persist(self.target.args.start_timeout, &later, async || {
            self.send(request.clone()).await
        })
        .await
    }

    pub async fn apply(&self, pod: &Pod, revision: u64) -> Result<(), Status> {
        self.insist(self.request(pod, revision)).await
    }

    pub async fn stop_with(
        &self,
        uid: &str,
        grace: u64,
        fencing_token: u64,
    ) -> Result<StopPodResponse, Status> {
        let sent =
            format!("StopPod uid={uid:?} grace_period={grace}s fencing_token={fencing_token}");
        let grace_period = Some(from_duration(Duration::from_secs(grace)));
        let request = StopPodRequest {
            uid: uid.to_owned(),
            grace_period,
            fencing_token,
            tombstone_only: false,
        };
        self.call(sent, request, async |request| {
            self.pods().stop_pod(request).await
        })
        .await
    }

    pub async fn stop(&self, pod: &Pod, grace: u64) -> Result<StopPodResponse, Status> {
        self.stop_with(&pod.uid, grace, 0).await
    }

    pub async fn bury(&self, pod: &Pod) -> Result<StopPodResponse, Status> {
        let sent = format!("StopPod uid={:?} tombstone_only=true", pod.uid);
        let request = StopPodRequest {
            uid: pod.uid.clone(),
            tombstone_only: true,
            ..Default::default()
        };
        self.call(sent, request, async |request| {
            self.pods().stop_pod(request).await
        })
        .await
    }

    pub async fn remove_with(&self, uid: &str, fencing_token: u64) -> Result<(), Status> {
        let sent = format!("RemovePod uid={uid:?} fencing_token={fencing_token}");
        let request = RemovePodRequest {
            uid: uid.to_owned(),
            fencing_token,
        };
        self.call(sent, request, async |request| {
            self.pods().remove_pod(request).await
        })
        .await
        .map(drop)
    }

    pub async fn remove(&self, pod: &Pod) -> Result<(), Status> {
        persist(self.patience(), &[Code::Unavailable], async || {
            self.remove_with(&pod.uid, 0).await
        })
        .await
    }

    /// Opens a stream, which has no deadline.
    pub async fn open<R>(
        &self,
        sent: impl Display,
        call: impl Future<Output = Result<Response<Streaming<R>>, Status>>,
    ) -> Result<Streaming<R>, Status> {
        self.note(sent);
        self.in_time(call).await.map(Response::into_inner)
    }

    pub async fn watch_nodes(&self) -> Verdict<Watcher<WatchNodesResponse>> {
        let stream = self
            .open("WatchNodes", self.nodes().watch_nodes(WatchNodesRequest {}))
            .await?;
        Watcher::after_snapshot(stream, &self.target.args).await
    }

    pub async fn watch(&self) -> Verdict<Watcher<WatchPodsResponse>> {
        let stream = self
            .open("WatchPods", self.pods().watch_pods(WatchPodsRequest {}))
            .await?;
        Watcher::after_snapshot(stream, &self.target.args).await
    }

    pub async fn watch_objects(&self) -> Verdict<Watcher<WatchObjectsResponse>> {
        let stream = self
            .open(
                "WatchObjects",
                self.objects().watch_objects(WatchObjectsRequest {}),
            )
            .await?;
        Watcher::after_snapshot(stream, &self.target.args).await
    }

    /// Sends a pod, and gives a watch that was opened before.
    pub async fn submit(&self, pod: &Pod) -> Verdict<Watcher<WatchPodsResponse>> {
        let watch = self.watch().await?;
        self.apply(pod, 1).await?;
        Ok(watch)
    }

    /// Sends a pod, and waits until it runs.
    pub async fn start(&self, pod: &Pod) -> Verdict<(Watcher<WatchPodsResponse>, PodStatus)> {
        let mut watch = self.submit(pod).await?;
        let status = watch.running(pod).await?;
        Ok((watch, status))
    }
}
