//! The fault test: real processes on two providers, while everything around them is broken.
//!
//! `FARNODE_FAULTS=500 cargo test --test e2e faults:: -- --nocapture` is the long run. `FARNODE_FAULT_SEED` picks another
//! schedule.

mod churn;
mod schedule;
mod witness;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use farnode_clients::provider::{Session, snapshot};
use farnode_kube::watch::{self, Target};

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

/// kube's client sweeps every 90 s for connections that have been idle as long. Each has a task and a descriptor.
const POOL_LIFE: Duration = Duration::from_secs(190);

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
    let (count, seed) = (
        number("FARNODE_FAULTS"),
        number("FARNODE_FAULT_SEED").unwrap_or(1),
    );
    let (cluster, _running) = own_cluster();
    let mut trial = Trial::begin(cluster, seed, count.is_some()).await;
    let everybody = [&SERVICES[..], &PROVIDERS].concat();
    let with_standby = [&everybody[..], &["standby"]].concat();
    let Some(count) = count else {
        return trial
            .round(&schedule::deck(&with_standby, &with_standby), None)
            .await;
    };

    // Growth shows only in a process that lives, so the later parts each spare some. They have no election, since a
    // deposed leader starts afresh.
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
        let (mut home, mut remote) = (
            Rig::bare(cluster, "near").await,
            Rig::bare(&REMOTE, "faults").await,
        );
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
        home.process_provider(&format!(
            "--metrics-listen unix:{}/near.http",
            home.dir.display()
        ));
        let pool = "--remote-node-selector farnode.dev/provider=faults --namespace-template faults";
        let metrics = format!("--metrics-listen unix:{}/far.http", home.dir.display());
        home.start(
            "far",
            &format!(
                "provider cluster --node far --client-kubeconfig {} {pool} {metrics}",
                remote.kubeconfig.display()
            ),
        );

        let witness = Arc::new(Mutex::new(Witness::new()));
        let (client, target, watcher) = (
            home.client.clone(),
            Target {
                path: home.path("pods"),
                ..Default::default()
            },
            witness.clone(),
        );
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
        let (mut random, mut hangs) = (
            fastrand::Rng::with_seed(seed),
            [
                &SERVICES[..],
                &PROVIDERS,
                &PROVIDERS,
                &[schedule::API_SERVER],
            ]
            .concat(),
        );
        random.shuffle(&mut hangs);
        hangs.retain(|_| long);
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
        let (rig, providers) = (&self.home, self.home.provider_flags(&PROVIDERS));
        let cache = format!("--cache {}", rig.socket("cache"));
        let sync = format!("sync {cache} {providers} {election}");
        let lines = [
            "informer-cache",
            &format!("node-controller {providers} {election}"),
            &sync,
            &format!("taint {cache} {election}"),
        ];
        for (name, line) in SERVICES
            .into_iter()
            .zip(lines)
            .chain((!election.is_empty()).then_some(("standby", &*sync)))
        {
            rig.start(
                name,
                &format!(
                    "{line} --metrics-listen unix:{}/{name}.http",
                    rig.dir.display()
                ),
            );
        }
    }

    /// So many faults, or else the deck once, and then the checks.
    async fn round(&mut self, deck: &[schedule::Fault], count: Option<usize>) {
        let (count, mut faults) = (count.unwrap_or(deck.len()), Vec::new());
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
        let (calm, limit) = (
            Instant::now(),
            if self.long {
                Duration::from_secs(30)
            } else {
                PATIENCE
            },
        );
        let mut disagreement = self.disagreement().await;
        while disagreement.is_some() && calm.elapsed() < limit {
            tokio::time::sleep(Duration::from_millis(250)).await;
            disagreement = self.disagreement().await;
        }
        let took = calm.elapsed();
        self.let_witness_catch_up().await;
        let mut witness = self.witness.lock().unwrap();
        let violations: Vec<_> = witness
            .violations()
            .into_iter()
            .chain(disagreement)
            .collect();
        eprintln!(
            "{count} faults: agreed after {took:.1?}; so far {} runs, and {} pods failed unrun",
            witness.run_count(),
            witness.failed_unrun()
        );
        drop(witness);
        if !violations.is_empty() {
            self.show_logs_of(&violations[0]);
            panic!("{violations:#?}");
        }
    }

    /// Its watch may still be backing off after a fault of the API server, and so not know that a pod was deleted.
    async fn let_witness_catch_up(&self) {
        let gated = json!({"spec": {"nodeName": null, "schedulingGates": [{"name": "marker"}]}});
        let uid = self.home.pod("marker", gated).await;
        until("the witness's watch", async || {
            self.witness.lock().unwrap().knows(&uid)
        })
        .await;
        self.home.delete("pods", "marker", None).await;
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
        let (pods, mut held) = (
            self.home
                .list("pods", "fieldSelector=spec.nodeName!=")
                .await,
            BTreeSet::new(),
        );
        for provider in PROVIDERS {
            let listed = async {
                snapshot(
                    Session::open(&self.home.socket(provider), "", "")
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
        let (all, running, alive) = (
            uids(&|_| true),
            uids(&|pod| !ended(pod)),
            self.witness.lock().unwrap().alive(),
        );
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

    /// Once its pools have closed their idle connections, a process uses little more than the least that it has.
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
        let (calm, mut last) = (Instant::now(), self.uses(names).await);
        while !grown(&last).is_empty() && calm.elapsed() < POOL_LIFE {
            tokio::time::sleep(Duration::from_secs(5)).await;
            last = self.uses(names).await;
        }
        for name in names {
            let (each, rest) = (
                Vec::from_iter(rounds.iter().map(|all| all[name])),
                calm.elapsed(),
            );
            eprintln!(
                "{name}: MiB, tasks and descriptors by round: {each:?}; {rest:.0?} later: {:?}",
                last[name]
            );
        }
        assert!(grown(&last).is_empty(), "{:?} grew", grown(&last));
    }

    async fn uses(&self, names: &[&'static str]) -> Uses {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let after = |text: &str, name: &str| {
            text.split(name)
                .nth(1)
                .unwrap()
                .split_whitespace()
                .next()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let mut uses = BTreeMap::new();
        for name in names {
            let (pid, mut metrics) = (self.home.pid(name), String::new());
            let mut http =
                tokio::net::UnixStream::connect(self.home.dir.join(format!("{name}.http")))
                    .await
                    .unwrap();
            http.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
                .await
                .unwrap();
            http.read_to_string(&mut metrics).await.unwrap();
            let memory = after(
                &std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap(),
                "RssAnon:",
            ) / 1024;
            uses.insert(
                *name,
                [
                    memory,
                    after(&metrics, "\nfarnode_tasks "),
                    std::fs::read_dir(format!("/proc/{pid}/fd"))
                        .unwrap()
                        .count(),
                ],
            );
        }
        uses
    }
}
