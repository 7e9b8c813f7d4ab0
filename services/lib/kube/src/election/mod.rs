//! Leader election, by compare-and-swap on a Lease.
//!
//! A standby takes over once the Lease has not changed for its whole duration, by the standby's own clock. The
//! leader's term ends after two thirds of that, counted from before its last successful write.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use farnode_server::{Backoff, flags, metrics};
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use parking_lot::Mutex;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, sleep_until, timeout},
};

mod restart;

pub use restart::restart_if_deposed;

use crate::{
    ApiError, Bucket, Term,
    client::{Cluster, ConfigError},
    keys, names,
    report::{Report, Standing},
    watch::{self, Event, Target},
};

const RETRY: Backoff = Backoff::from_millis(50, 1000);

/// The longest time between renewals, which keeps what the Lease says of providers fresh.
const RENEWAL: Duration = Duration::from_secs(2);

static LEADS: LazyLock<metrics::Gauge> =
    LazyLock::new(|| metrics::gauge("leader", "Whether this replica does the work"));

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Failover")]
pub struct ElectionArgs {
    /// Work only while holding a Lease, so that other replicas can stand by
    #[arg(long)]
    leader_elect: bool,

    /// The Lease's namespace [default: the pod's, or the kubeconfig's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    leader_elect_namespace: Option<String>,

    /// The Lease's name [default: farnode-SERVICE]
    #[arg(long, value_name = "NAME", value_parser = name)]
    leader_elect_name: Option<String>,

    /// How long a standby waits for a silent leader, in whole seconds. The leader stops after two thirds of it
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = whole_seconds)]
    leader_elect_lease_duration: Duration,
}

fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase())
        .filter(|name| names::is_dns_subdomain(name))
        .ok_or("use letters, digits, '-' and '.'")
}

fn whole_seconds(text: &str) -> Result<Duration, String> {
    Some(flags::period(text)?)
        .filter(|time| time.subsec_nanos() == 0)
        .ok_or_else(|| "use whole seconds".to_owned())
}

pub struct Election {
    pub term: Term,
    /// `None` without `--leader-elect`.
    contest: Option<Contest>,
}

struct Contest {
    client: Client,
    namespace: String,
    name: String,
    service: &'static str,
    identity: String,
    duration: Duration,
    seen: Sender<Seen>,
    /// As we last wrote it, while it is ours.
    held: Mutex<Option<Lease>>,
}

#[derive(Clone, Default)]
struct Seen {
    /// `None` until the first list has ended.
    at: Option<Instant>,
    /// Its last state, also once it has been deleted.
    lease: Option<Lease>,
    deleted: bool,
}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

pub fn duration(lease: &Lease) -> Duration {
    let seconds = lease
        .spec
        .as_ref()
        .and_then(|spec| spec.lease_duration_seconds)
        .unwrap_or_default();
    Duration::from_secs(seconds.unsigned_abs().into())
}

impl Election {
    pub fn new(
        args: &ElectionArgs,
        cluster: &Cluster,
        service: &'static str,
    ) -> Result<Self, ConfigError> {
        if !args.leader_elect {
            return Ok(Self {
                term: Term::default(),
                contest: None,
            });
        }
        let fresh = || {
            format!(
                "{}_{:08x}",
                rustix::system::uname().nodename().to_string_lossy(),
                fastrand::u32(..)
            )
        };
        let contest = Contest {
            // Its own connections, so that no other work can cost the term.
            client: cluster.client(Bucket::per_second(50, 50))?,
            namespace: args
                .leader_elect_namespace
                .clone()
                .unwrap_or_else(|| cluster.namespace().to_owned()),
            name: args
                .leader_elect_name
                .clone()
                .unwrap_or_else(|| format!("farnode-{service}")),
            service,
            identity: restart::earlier_identity().unwrap_or_else(fresh),
            duration: args.leader_elect_lease_duration,
            seen: Sender::default(),
            held: Mutex::default(),
        };
        Ok(Self {
            term: Term::elective(),
            contest: Some(contest),
        })
    }

    /// Waits to be elected, and then does the work. `standing_by` is called once the Lease has been read.
    ///
    /// It returns if the term is lost. The program then ends as usual, and calls [`restart_if_deposed`].
    pub async fn lead(
        &self,
        standing_by: impl FnOnce(),
        providers: impl Fn() -> BTreeMap<String, Standing>,
        work: impl Future<Output = ()>,
    ) {
        LEADS.set(self.contest.is_none().into());
        let Some(contest) = &self.contest else {
            return work.await;
        };
        restart::notice_signals();
        let campaign = async {
            let _ = contest
                .seen
                .subscribe()
                .wait_for(|seen| seen.at.is_some())
                .await;
            standing_by();
            let token = contest.win(&self.term).await;
            tracing::info!(
                identity = contest.identity,
                fencing_token = token,
                "leading"
            );
            LEADS.set(1);
            let expiry = async {
                while let Some(left) = crate::non_empty(self.term.time_left()) {
                    sleep(left).await;
                }
            };
            let why = tokio::select! {
                biased;
                () = expiry => "its Lease was not renewed in time",
                () = contest.keep(&self.term, token, providers) => "another replica holds its Lease",
                () = work => return,
            };
            self.term.set(0, Instant::now());
            tracing::warn!("no longer leading, since {why}; restarting as a standby");
            *contest.held.lock() = None;
            restart::request(&contest.identity);
        };
        tokio::select! {
            () = contest.follow() => {}
            () = campaign => {}
        }
    }

    /// Ends the term, and frees the Lease so that a standby need not wait.
    pub async fn resign(&self) {
        self.term.set(0, Instant::now());
        let Some(contest) = self
            .contest
            .as_ref()
            .filter(|contest| contest.held.lock().is_some())
        else {
            return;
        };
        let release = async {
            loop {
                let mut lease = contest.api().get(&contest.name).await?;
                if holder(&lease) != Some(&contest.identity) {
                    return Ok(());
                }
                lease.spec.get_or_insert_default().holder_identity = None;
                match contest
                    .api()
                    .replace(&contest.name, &PostParams::default(), &lease)
                    .await
                    .map_err(ApiError::from)
                {
                    // Our own last renewal may still have been on its way.
                    Err(error) if error.is(409) => {}
                    other => return other.map(drop),
                }
            }
        };
        match timeout(Duration::from_secs(5), release)
            .await
            .unwrap_or_else(|late| Err(ApiError::other(&late)))
        {
            Ok(()) => tracing::info!("gave up the lead"),
            Err(error) => {
                tracing::warn!(%error, "cannot free the Lease; a standby will wait until it expires")
            }
        }
    }
}

impl Contest {
    fn api(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn follow(&self) {
        let path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
            self.namespace
        );
        let (target, mut listed) = (
            Target {
                path,
                labels: None,
                fields: Some(format!("metadata.name={}", self.name)),
            },
            false,
        );
        watch::follow(&self.client, &target, |event: Event<Lease>| match event {
            Event::Listing => listed = false,
            Event::Applied(lease) => {
                listed = true;
                self.observe(Some(lease));
            }
            Event::Deleted(_) => self.observe(None),
            Event::Listed if !listed => self.observe(None),
            Event::Listed | Event::Watching | Event::Failed(_) => {}
        })
        .await;
    }

    fn observe(&self, lease: Option<Lease>) {
        self.seen.send_if_modified(|seen| {
            let same = seen.at.is_some()
                && seen.lease.as_ref().filter(|_| !seen.deleted) == lease.as_ref();
            if !same {
                *seen = Seen {
                    at: Some(Instant::now()),
                    deleted: lease.is_none(),
                    lease: lease.or(seen.lease.take()),
                };
            }
            !same
        });
    }

    /// Returns the term's fencing token.
    async fn win(&self, term: &Term) -> u64 {
        let (mut changes, mut failures) = (self.seen.subscribe(), 0u32);
        let mark = |seen: &Seen| {
            seen.lease
                .as_ref()?
                .annotations()
                .get(keys::UNINSTALL)
                .cloned()
        };
        let mark_at_start = mark(&changes.borrow());
        loop {
            let seen = changes.borrow_and_update().clone();
            if mark(&seen).is_some_and(|mark| Some(mark) != mark_at_start) {
                tracing::info!(
                    "farnode is being uninstalled, so this replica will not take over unless it is restarted"
                );
                return std::future::pending().await;
            }
            // A deleted Lease frees nothing: its holder may not know yet.
            let wait = seen
                .lease
                .as_ref()
                .filter(|lease| holder(lease).is_some_and(|holder| holder != self.identity));
            tokio::select! {
                biased;
                _ = changes.changed() => continue,
                () = sleep_until(seen.at.unwrap_or_else(Instant::now) + wait.map(duration).unwrap_or_default()) => {}
            }
            // The clock keeps tokens rising even if the Lease, and with it the last token, has been deleted.
            let last = seen
                .lease
                .as_ref()
                .map_or(0, |lease| Report::on(lease).fencing_token);
            let token = last
                .saturating_add(1)
                .max(Timestamp::now().as_microsecond().unsigned_abs());
            match self
                .write(
                    term,
                    seen.lease.filter(|_| !seen.deleted),
                    token,
                    BTreeMap::new(),
                )
                .await
            {
                Ok(()) => return token,
                Err(error) if !error.is(409) && failures == 0 => {
                    tracing::warn!(%error, "cannot take the Lease; retrying")
                }
                Err(_) => {}
            }
            failures = failures.saturating_add(1);
            sleep(RETRY.jittered(failures)).await;
            // The watch may be behind, as it is after an outage.
            if let Ok(Ok(live)) = timeout(self.duration / 5, self.api().get_opt(&self.name)).await {
                self.observe(live);
            }
        }
    }

    /// Renews the Lease until somebody else turns out to hold it.
    async fn keep(
        &self,
        term: &Term,
        token: u64,
        providers: impl Fn() -> BTreeMap<String, Standing>,
    ) {
        let (mut changes, mut failures) = (self.seen.subscribe(), 0u32);
        let is_ours = |lease: &Lease| holder(lease).is_none_or(|holder| holder == self.identity);
        loop {
            // Whatever the watch shows is only a hint to look now: it can be older than our own write.
            let disturbed = async {
                while changes.changed().await.is_ok() {
                    let seen = changes.borrow_and_update();
                    if seen.deleted || seen.lease.as_ref().and_then(holder) != Some(&self.identity)
                    {
                        break;
                    }
                }
            };
            let _ = timeout(
                if failures == 0 {
                    RENEWAL.min(self.duration / 7)
                } else {
                    RETRY.jittered(failures)
                },
                disturbed,
            )
            .await;
            let mut base = self.held.lock().clone();
            if failures > 0 {
                match timeout(self.duration / 5, self.api().get_opt(&self.name)).await {
                    Ok(Ok(Some(live))) if !is_ours(&live) => return,
                    Ok(Ok(live)) => base = live,
                    _ => {}
                }
            }
            let renewed = self.write(term, base, token, providers()).await;
            failures = if renewed.is_ok() {
                0
            } else {
                failures.saturating_add(1)
            };
            if let (Err(error), 2) = (renewed, failures) {
                tracing::warn!(%error, "cannot renew the leader's Lease; retrying");
            }
        }
    }

    /// Writes the Lease as ours, over `base` and over nothing else, and extends the term if that succeeds.
    async fn write(
        &self,
        term: &Term,
        base: Option<Lease>,
        fencing_token: u64,
        providers: BTreeMap<String, Standing>,
    ) -> Result<(), ApiError> {
        let (began, now, exists) = (Instant::now(), MicroTime(Timestamp::now()), base.is_some());
        let mut lease = base.unwrap_or_default();
        let (renewal, old) = (
            holder(&lease) == Some(&self.identity),
            lease.spec.take().unwrap_or_default(),
        );
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: self.duration.as_secs().try_into().ok(),
            acquire_time: old.acquire_time.filter(|_| renewal).or(Some(now.clone())),
            lease_transitions: Some(
                old.lease_transitions
                    .map_or(0, |count| count.saturating_add((!renewal).into())),
            ),
            renew_time: Some(now),
            ..Default::default()
        });
        lease.metadata.name = Some(self.name.clone());
        lease
            .labels_mut()
            .insert(keys::SERVICE.to_owned(), self.service.to_owned());
        let report = Report {
            version: Report::VERSION,
            fencing_token,
            providers,
        };
        lease.annotations_mut().insert(
            keys::LEADER.to_owned(),
            serde_json::json!(report).to_string(),
        );

        let (api, params) = (self.api(), PostParams::default());
        let write = async {
            if exists {
                api.replace(&self.name, &params, &lease).await
            } else {
                api.create(&params, &lease).await
            }
        };
        *self.held.lock() = Some(
            timeout(self.duration / 3, write)
                .await
                .map_err(|late| ApiError::other(&late))??,
        );
        term.set(fencing_token, began + self.duration * 2 / 3);
        Ok(())
    }
}
