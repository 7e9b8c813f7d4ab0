//! What sync remembers of its own calls about one pod. Losing it, as a restart does, costs repeated calls only.

use std::time::Duration;

use farnode_kube::queue::RETRY;
use farnode_proto::provider::{RestartPolicy, Revision};
use farnode_server::{Backoff, text};
use k8s_openapi::api::core::v1::PodStatus;
use tokio::time::Instant;
use tonic::{Code, Status};

use crate::{status::Notice, tokens::Token};

/// For a provider that has said "not now".
const SLOW_RETRY: Backoff = Backoff::from_millis(2000, 30_000);

#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// As the cluster last gave it.
    pub identity: Option<Identity>,
    pub first_seen: Option<Instant>,
    /// When the API server last confirmed that the pod exists.
    pub confirmed_at: Option<Instant>,
    /// The API server has confirmed that it does not.
    pub gone: bool,
    /// The cache has reported its deletion.
    pub deleted: bool,
    /// The provider has reported the pod, or accepted it.
    pub taken: bool,
    /// The last revision sent, and whether the provider accepted it.
    pub sent: Option<(Revision, bool)>,
    /// When an ApplyPod last returned OK.
    pub accepted_at: Option<Instant>,
    /// The first session in which an ApplyPod ended with its outcome unknown.
    pub uncertain_in: Option<u64>,
    /// It was this process that marked the pod as dispatched.
    pub marked: bool,
    /// Admission has had its say.
    pub judged: bool,
    pub tokens: Vec<Token>,
    /// The sequence number of the provider's last event that was passed on.
    pub last_event: Option<u64>,
    /// Warnings about its inputs that have their Events.
    pub warned: Vec<Notice>,
    pub stop: Option<Stop>,
    /// A StopPod that asked only for a tombstone, and so has no end to its grace.
    pub burial: Option<Stop>,
    /// The session in which RemovePod returned OK.
    pub removed_in: Option<u64>,
    pub setback: Option<Setback>,
    /// A refusal that fails the pod. One that always restarts stays Pending if its provider refuses it: were it
    /// Failed, its ReplicaSet would replace it without end.
    pub refusal: Option<Notice>,
    /// A status that the API server stored differently, as an older one does with newer fields, and the
    /// resourceVersion that resulted. Writing it again would change nothing.
    pub altered: Option<Box<(PodStatus, String)>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub namespace: String,
    pub name: String,
    pub node: String,
}

/// A StopPod that returned OK.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub session: u64,
    pub grace: Duration,
    pub at: Instant,
    pub unknown: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// With the digest of what was sent.
    Apply(String),
    Stop,
    Bury,
    Remove,
}

/// The last call, if it failed.
#[derive(Clone, Debug)]
pub struct Setback {
    pub call: Call,
    pub session: u64,
    pub notice: Notice,
    /// `None` for a refusal for good.
    pub retry_at: Option<Instant>,
    pub failures: u32,
}

impl Memory {
    /// The provider lists the pod.
    pub fn note_held(&mut self) {
        self.taken = true;
        self.setback.take_if(|setback| setback.call == Call::Bury);
    }

    pub fn note_apply(
        &mut self,
        revision: Revision,
        policy: RestartPolicy,
        session: u64,
        result: Result<(), &Status>,
        now: Instant,
    ) {
        let call = Call::Apply(revision.digest.clone());
        self.sent = Some((revision, result.is_ok()));
        let Err(status) = result else {
            (self.taken, self.accepted_at, self.setback, self.refusal) =
                (true, Some(now), None, None);
            return;
        };
        let (reason, backoff) = match status.code() {
            Code::InvalidArgument => ("ProviderRefused", None),
            Code::ResourceExhausted => ("ProviderFull", Some(SLOW_RETRY)),
            Code::FailedPrecondition => ("ProviderNotReady", Some(SLOW_RETRY)),
            _ => {
                self.uncertain_in.get_or_insert(session);
                ("ProviderFailed", Some(RETRY))
            }
        };
        let notice = Notice::new(reason, text::status(status));
        self.refusal =
            (backoff.is_none() && policy != RestartPolicy::Always).then(|| notice.clone());
        self.set_back(call, session, notice, backoff, now);
    }

    /// An apply that failed before it reached the provider.
    pub fn note_unsent(&mut self, digest: String, session: u64, notice: Notice, now: Instant) {
        self.set_back(Call::Apply(digest), session, notice, Some(RETRY), now);
    }

    pub fn note_stop(
        &mut self,
        grace: Duration,
        session: u64,
        result: Result<bool, &Status>,
        now: Instant,
    ) {
        match result {
            Ok(unknown) => {
                (self.stop, self.setback) = (
                    Some(Stop {
                        session,
                        grace,
                        at: now,
                        unknown,
                    }),
                    None,
                )
            }
            Err(status) => {
                let notice = Notice::new(
                    "ProviderFailed",
                    format!("cannot stop the pod: {}", text::status(status)),
                );
                self.set_back(Call::Stop, session, notice, Some(RETRY), now);
            }
        }
    }

    pub fn note_burial(&mut self, session: u64, result: Result<bool, &Status>, now: Instant) {
        match result {
            Ok(unknown) => {
                (self.burial, self.setback) = (
                    Some(Stop {
                        session,
                        grace: Duration::MAX,
                        at: now,
                        unknown,
                    }),
                    None,
                );
            }
            Err(status) => {
                let message = format!(
                    "cannot make sure that the pod does not start: {}",
                    text::status(status)
                );
                self.set_back(
                    Call::Bury,
                    session,
                    Notice::new("ProviderFailed", message),
                    Some(RETRY),
                    now,
                );
            }
        }
    }

    pub fn note_remove(&mut self, session: u64, result: Result<(), &Status>, now: Instant) {
        match result {
            Ok(()) => (self.removed_in, self.setback) = (Some(session), None),
            Err(status) => {
                let notice = Notice::new(
                    "ProviderFailed",
                    format!("cannot remove the pod: {}", text::status(status)),
                );
                self.set_back(Call::Remove, session, notice, Some(RETRY), now);
            }
        }
    }

    fn set_back(
        &mut self,
        call: Call,
        session: u64,
        notice: Notice,
        backoff: Option<Backoff>,
        now: Instant,
    ) {
        let failures = self
            .setback
            .as_ref()
            .map_or(0, |last| last.failures)
            .saturating_add(1);
        let retry_at = backoff.map(|backoff| now + backoff.jittered(failures));
        self.setback = Some(Setback {
            call,
            session,
            notice,
            retry_at,
            failures,
        });
    }
}
