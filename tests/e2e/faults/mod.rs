//! The fault test: real processes on two providers, while everything around them is broken.
//!
//! `FARNODE_FAULTS=500 cargo test --test e2e faults:: -- --nocapture` is the long run.
//! `FARNODE_FAULT_SEED` picks another schedule. docs/faults.md lists the faults and the checks.

mod churn;
mod schedule;
mod witness;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use farnode_clients::provider::{ProviderSession, snapshot};
use farnode_kube::watch::{self, WatchTarget};
use jiff::Timestamp;

use self::{schedule::Saboteur, witness::Witness};
use crate::harness::*;

/// The process provider, and the cluster provider.
const PROVIDERS: [&str; 2] = ["near", "far"];
const SERVICES: [&str; 4] = ["cache", "node-controller", "sync", "taint"];

/// How many rounds of the long run a process lives through, to show growth.
const SPARING_ROUNDS: usize = 6;

/// Each process's anonymous memory in MiB, asynchronous tasks, and file descriptors.
type Uses = BTreeMap<&'static str, [usize; 3]>;

/// How much of each a process may gain, since pods come and go.
const SLACK: [usize; 3] = [3, 16, 14];

/// kube's client sweeps every 90 s for connections that have been idle as long. Each has a task and
/// a descriptor.
const POOL_LIFE: Duration = Duration::from_secs(190);

/// How long the long run gives the cluster and the providers to agree after a round's last fault.
const AGREEMENT_LIMIT: Duration = Duration::from_secs(30);

struct Trial {
    home: Rig,
    remote: Rig,
    proxies: [Proxy; 2],
    witness: Arc<Mutex<Witness>>,
    random: fastrand::Rng,
    /// Only the long run has the machine to itself, so only it is held to a time.
    long: bool,
    /// Whose turn it is to hang, one in each round of the long run until all have.
    hangs: Vec<&'static str>,
}

#[tokio::test]
async fn no_pod_is_lost_repeated_or_wrongly_stopped_under_faults() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.trim().parse::<u64>().expect(name))
    };
    let count = number("FARNODE_FAULTS");
    let seed = number("FARNODE_FAULT_SEED").unwrap_or(1);
    let (cluster, _running) = own_cluster();
    let mut trial = Trial::begin(cluster, seed, count.is_some()).await;
    let everybody = [&SERVICES[..], &PROVIDERS].concat();
    let with_standby = [&everybody[..], &["standby"]].concat();
    let Some(count) = count else {
        return trial
            .round(&schedule::deck(&with_standby, &with_standby), None)
            .await;
    };

    // Growth shows only in a process that lives, so the later parts each spare some. They have no
    // election, since a deposed leader starts afresh.
    let each = Some((count as usize).div_ceil(3 + 2 * SPARING_ROUNDS));
    for _ in 0..3 {
        trial
            .round(&schedule::deck(&with_standby, &with_standby), each)
            .await;
    }
    trial.home.kill("standby");
    trial.start_services("");
    for (mortal, spared) in [(&PROVIDERS[..], &SERVICES[..]), (&SERVICES, &PROVIDERS)] {
        let mut uses = Vec::new();
        for _ in 0..SPARING_ROUNDS {
            trial.round(&schedule::deck(&everybody, mortal), each).await;
            uses.push(trial.uses(spared).await);
        }
        trial.check_growth(spared, uses).await;
    }
}

impl Trial {
    async fn begin(cluster: &'static Shared, seed: u64, long: bool) -> Self {
        let mut home = Rig::bare(cluster, "near").await;
        let mut remote = Rig::bare(&REMOTE, "faults").await;
        home.namespace("near").await;
        remote.process_provider("");
        remote.services(
            &["faults"],
            &format!("--disable-taint {}", kubelet_flags_in(&REMOTE)),
            "",
        );
        let proxies = [
            Proxy::before(&mut home).await,
            Proxy::before(&mut remote).await,
        ];
        home.process_provider(&home.metrics_flag("near"));
        let pool = "--remote-node-selector farnode.dev/provider=faults --namespace-template faults";
        let metrics = home.metrics_flag("far");
        home.start(
            "far",
            &format!(
                "provider cluster --node far --client-kubeconfig {} {pool} {metrics}",
                remote.kubeconfig.display()
            ),
        );

        let witness = Arc::new(Mutex::new(Witness::new()));
        let client = home.client.clone();
        let target = WatchTarget {
            path: home.path("pods"),
            ..Default::default()
        };
        let watcher = witness.clone();
        tokio::spawn(async move {
            watch::follow(&client, &target, |event| watcher.lock().unwrap().see(event)).await
        });
        let listener = witness.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(200)).await;
                listener.lock().unwrap().listen();
            }
        });

        let mut random = fastrand::Rng::with_seed(seed);
        let mut hangs = [
            &SERVICES[..],
            &PROVIDERS,
            &PROVIDERS,
            &[schedule::API_SERVER],
        ]
        .concat();
        random.shuffle(&mut hangs);
        if !long {
            hangs.clear();
        }
        let trial = Self {
            home,
            remote,
            proxies,
            witness,
            random,
            long,
            hangs,
        };
        trial.start_services("--leader-elect --leader-elect-lease-duration 5s");
        churn::begin(&trial.home, &trial.witness).await;
        trial
            .home
            .wait_all("pods", "", |pods| {
                pods.len() == 12 && pods.iter().all(is_ready)
            })
            .await;
        trial
    }

    fn start_services(&self, election: &str) {
        let rig = &self.home;
        let start =
            |name, line: &str| rig.start(name, &format!("{line} {}", rig.metrics_flag(name)));
        let providers = rig.provider_flags(&PROVIDERS);
        let cache = format!("--cache {}", rig.socket("cache"));
        let sync = format!("sync {cache} {providers} {election}");

        start("cache", "informer-cache");
        start(
            "node-controller",
            &format!("node-controller {providers} {election}"),
        );
        start("sync", &sync);
        start("taint", &format!("taint {cache} {election}"));
        if !election.is_empty() {
            start("standby", &sync);
        }
    }

    /// Deals so many faults, or else the deck once, and then makes the checks.
    async fn round(&mut self, deck: &[schedule::Fault], count: Option<usize>) {
        let count = count.unwrap_or(deck.len());
        self.deal(deck, count).await;

        let calm = Instant::now();
        let disagreement = self.wait_for_agreement().await;
        let took = calm.elapsed();
        if let Some(disagreement) = disagreement {
            let seen = self.witness.lock().unwrap().violations();
            self.fail(&[vec![disagreement], seen].concat());
        }
        self.run_calm_pods().await;

        let mut witness = self.witness.lock().unwrap();
        let mut violations = witness.violations();
        violations.extend(witness.failed_unrun());
        for provider in PROVIDERS {
            if !witness.has_seen_success_on(provider) {
                violations.push(format!("no run-once pod has succeeded on {provider}"));
            }
        }
        eprintln!(
            "{count} faults: agreed after {took:.1?}; so far {} runs",
            witness.run_count()
        );
        drop(witness);
        if !violations.is_empty() {
            self.fail(&violations);
        }
    }

    /// Keeps workloads coming and going until the last of the faults has been undone.
    async fn deal(&mut self, deck: &[schedule::Fault], count: usize) {
        let mut faults = Vec::new();
        while faults.len() < count {
            let dealt = faults.len();
            faults.extend(deck);
            self.random.shuffle(&mut faults[dealt..]);
        }
        if let Some(name) = self.hangs.pop() {
            faults[self.random.usize(..count)] = schedule::Fault::Hang(name);
        }

        let saboteur = Saboteur {
            rig: &self.home,
            proxies: [&self.proxies[0], &self.proxies[1]],
        };
        tokio::select! {
            () = churn::run(&self.home, &self.witness, self.random.fork()) => {}
            () = saboteur.play(&faults[..count], &mut self.random) => {}
        }
    }

    /// Returns how the cluster and the providers still disagree, if they do when the time is up.
    async fn wait_for_agreement(&self) -> Option<String> {
        let limit = if self.long { AGREEMENT_LIMIT } else { PATIENCE };
        let calm = Instant::now();
        loop {
            let disagreement = self.disagreement().await;
            if disagreement.is_none() || calm.elapsed() >= limit {
                return disagreement;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Runs a run-once pod on each provider.
    ///
    /// They are also a barrier for the witness. Its watch may still be backing off after a fault of
    /// the API server, but once it has shown their ends, it has shown every earlier deletion.
    async fn run_calm_pods(&self) {
        for provider in PROVIDERS {
            let name = format!("calm-{provider}-{}", Timestamp::now().as_millisecond());
            let container = self.witness.lock().unwrap().container(0);
            let spec =
                json!({"nodeName": provider, "restartPolicy": "Never", "containers": [container]});
            let uid = self.home.pod(&name, json!({"spec": spec})).await;
            until(&format!("{name} to end"), async || {
                self.witness.lock().unwrap().has_seen_end(&uid)
            })
            .await;
            self.home.delete("pods", &name, None).await;
        }
    }

    fn fail(&self, violations: &[String]) -> ! {
        self.show_logs_of(&violations[0]);
        panic!("{violations:#?}");
    }

    fn show_logs_of(&self, violation: &str) {
        let uid = violation
            .split(|c: char| !c.is_ascii_hexdigit() && c != '-')
            .find(|word| word.len() == 36)
            .unwrap_or("no UID");
        for name in ["sync", "standby", "near", "far"] {
            self.home
                .log(name)
                .lines()
                .filter(|line| line.contains(uid))
                .for_each(|line| eprintln!("{name}: {line}"));
        }
    }

    async fn disagreement(&self) -> Option<String> {
        // A pod without a node is the scheduler's.
        let pods = self
            .home
            .list("pods", "fieldSelector=spec.nodeName!=")
            .await;
        let mut held = BTreeSet::new();
        for provider in PROVIDERS {
            let listed = async {
                snapshot(
                    ProviderSession::open(&self.home.socket(provider), "", "")
                        .await?
                        .watch_pods(),
                )
                .await
            };
            match listed.await {
                Ok((_, entries)) => held.extend(entries.into_keys()),
                Err(status) => return Some(format!("disagreement: {provider} says {status}")),
            }
        }
        let uids = |chosen: &dyn Fn(&Value) -> bool| {
            BTreeSet::from_iter(
                pods.iter()
                    .filter(|pod| chosen(pod))
                    .map(|pod| uid_of(pod).to_owned()),
            )
        };
        let ended = |pod: &Value| ["Succeeded", "Failed"].contains(&phase(pod));
        let unsettled = uids(&|pod| {
            !ended(pod) && (!is_ready(pod) || pod["metadata"]["deletionTimestamp"].is_string())
        });
        let all = uids(&|_| true);
        let running = uids(&|pod| !ended(pod));
        let alive = self.witness.lock().unwrap().alive();
        let copies = self.remote.list("pods", "").await;
        let copies =
            BTreeSet::from_iter(copies.iter().map(|copy| {
                text(&copy["metadata"]["labels"]["farnode.dev/origin-uid"]).to_owned()
            }));
        let faults = [
            ("are neither ready nor ended", unsettled),
            ("have a process left over", &alive - &running),
            ("have no process", &running - &alive),
            ("are missing at their provider", &running - &held),
            ("are left at a provider", &(&held | &copies) - &all),
        ];
        faults
            .iter()
            .find(|(_, uids)| !uids.is_empty())
            .map(|(what, uids)| format!("disagreement: {uids:?} {what}"))
    }

    /// Once its pools have closed their idle connections, a process may use only a little more
    /// than it did after any round.
    async fn check_growth(&self, names: &[&'static str], rounds: Vec<Uses>) {
        let grown = |now: &Uses| {
            let exceeds = |name, what: usize| {
                rounds
                    .iter()
                    .any(|then| now[name][what] > then[name][what] + SLACK[what])
            };
            Vec::from_iter(
                names
                    .iter()
                    .filter(|name| (0..SLACK.len()).any(|what| exceeds(**name, what))),
            )
        };
        let calm = Instant::now();
        let mut last = self.uses(names).await;
        while !grown(&last).is_empty() && calm.elapsed() < POOL_LIFE {
            tokio::time::sleep(Duration::from_secs(5)).await;
            last = self.uses(names).await;
        }
        for name in names {
            let each = Vec::from_iter(rounds.iter().map(|all| all[name]));
            let rest = calm.elapsed();
            eprintln!(
                "{name}: MiB, tasks and descriptors by round: {each:?}; {rest:.0?} later: {:?}",
                last[name]
            );
        }
        assert!(grown(&last).is_empty(), "{:?} grew", grown(&last));
    }

    async fn uses(&self, names: &[&'static str]) -> Uses {
        let mut uses = BTreeMap::new();
        for name in names {
            let pid = self.home.pid(name);
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let (_, rest) = status.split_once("RssAnon:").unwrap();
            let kib: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
            let tasks = self.home.metric(name, "farnode_tasks").await.unwrap();
            let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd"))
                .unwrap()
                .count();
            uses.insert(*name, [kib / 1024, tasks, descriptors]);
        }
        uses
    }
}
