//! Replaces the released processes one at a time, and watches what that does to running pods.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::Path,
};

use farnode_proto::provider::{ApplyPodRequest, Capability};
use futures::future::join_all;

use crate::{
    current,
    harness::*,
    installation::{Installation, Provider, Service},
    pods, released,
    tap::Tap,
};

/// What each provider declares.
pub type Capabilities = HashMap<Provider, BTreeSet<i32>>;

/// An installation with a [`Tap`] in front of each provider.
pub struct Rollout {
    pub site: Installation,
    taps: HashMap<Provider, Tap>,
    survivors: Vec<Survivor>,
    /// The number of barriers so far, which keeps their pods' names apart.
    barriers: usize,
}

/// A pod that must run on through the upgrade.
pub struct Survivor {
    pub name: String,
    pub provider: Provider,
    run: Run,
    /// Its ApplyPod calls before the upgrade began.
    earlier_applies: usize,
}

/// What tells one run of a pod's container from another.
#[derive(Debug, PartialEq)]
struct Run {
    pod_uid: String,
    restart_count: Value,
    state: Value,
    /// On this machine, since a status could hide a restart.
    pid: i32,
}

impl Rollout {
    /// Starts the released version of everything. Its providers seem to lack `hidden`.
    pub async fn start(site: Installation, hidden: Option<Capability>) -> Self {
        pods::create_sources(site.home()).await;
        let mut rollout = Self {
            site,
            taps: HashMap::new(),
            survivors: Vec::new(),
            barriers: 0,
        };
        for provider in rollout.site.providers.clone() {
            let mut tap = Tap::new(rollout.site.home(), &rollout.site.name_of(provider));
            tap.hidden = hidden;
            rollout.taps.insert(provider, tap);
            rollout.start_provider(provider, &released()).await;
        }
        for service in Service::ALL {
            rollout.site.start_service(service, &released());
        }
        rollout.site.wait_for_nodes().await;
        rollout
    }

    async fn start_provider(&mut self, provider: Provider, binary: &Path) {
        let tap = self.taps.get_mut(&provider).unwrap();
        let listen = format!("--listen {}", tap.back);
        self.site.start_provider(provider, binary, &listen).await;
        tap.open().await;
    }

    /// Notes how these pods, which run [`pods::SERVER`], stand before the upgrade.
    pub async fn watch(&mut self, pods: Vec<(String, Provider)>) {
        for (name, provider) in pods {
            self.site.home().wait("pods", &name, is_ready).await;
            self.survivors.push(Survivor {
                run: run_of(self.site.home(), &name).await,
                name,
                provider,
                earlier_applies: 0,
            });
        }
        self.barrier().await;
        for survivor in &mut self.survivors {
            let traffic = self.taps[&survivor.provider].traffic();
            survivor.earlier_applies = traffic.applies[&survivor.name].len();
        }
    }

    pub fn survivors(&self) -> &[Survivor] {
        &self.survivors
    }

    /// The ApplyPod calls for a watched pod since [`Rollout::watch`].
    pub fn later_applies(&self, pod: &str) -> Vec<ApplyPodRequest> {
        let survivor = self.survivors.iter().find(|it| it.name == pod).unwrap();
        let traffic = self.taps[&survivor.provider].traffic();
        traffic.applies[pod][survivor.earlier_applies..].to_vec()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.taps
            .iter()
            .map(|(provider, tap)| (*provider, tap.traffic().capabilities.clone()))
            .collect()
    }

    /// Stops the service, starts this version's, and asserts that no pod has restarted.
    pub async fn replace_service(&mut self, service: Service) {
        self.site.home().terminate(service.name()).await;
        self.site.start_service(service, &current());
        self.site.home().serving(service.name()).await;
        self.assert_pods_run_on(service.name()).await;
    }

    /// The same for a provider, which from now on shows all of its capabilities.
    pub async fn replace_provider(&mut self, provider: Provider) {
        let name = self.site.name_of(provider);
        let tap = self.taps.get_mut(&provider).unwrap();
        tap.close().await;
        tap.hidden = None;
        self.site.home().terminate(&name).await;
        let earlier_watches = tap.traffic().pod_watches;

        self.start_provider(provider, &current()).await;
        until("sync to connect to the new provider", async || {
            self.taps[&provider].traffic().pod_watches > earlier_watches
        })
        .await;
        self.assert_pods_run_on(&name).await;
    }

    async fn assert_pods_run_on(&mut self, replaced: &str) {
        self.barrier().await;
        let rig = self.site.home();
        for Survivor { name, run, .. } in &self.survivors {
            assert_eq!(&run_of(rig, name).await, run, "{name}, after {replaced}");
        }
        // These go through node-controller, so they also wait for that to be back.
        for provider in &self.site.providers {
            let pod = self.survivors.iter().find(|it| it.provider == *provider);
            pods::wait_for_logs(rig, &pod.unwrap().name).await;
        }
    }

    /// Returns once sync has compared each watched pod with what its provider holds, and has made
    /// any ApplyPod call that it finds due.
    ///
    /// sync writes a pod's status only when no call for it is due, so the repair of a spoiled
    /// status proves that. But no call is due either while the pod's ConfigMaps, Secrets or
    /// Services still load. So a new pod that needs the same ones must run first.
    async fn barrier(&mut self) {
        self.barriers += 1;
        // The drain would evict a new pod from its node. sync loads each object once for all nodes.
        let undrained = self.site.providers.iter().copied();
        let undrained = undrained.filter(|provider| *provider != Provider::Drainable);
        join_all(undrained.map(|provider| self.run_a_new_pod(provider))).await;

        let rig = self.site.home();
        let repairs = self.survivors.iter().map(async |Survivor { name, .. }| {
            let spoil = json!({"status": {"message": "spoiled"}});
            let spoiled = rig.patch("pods", &format!("{name}/status"), spoil).await;
            assert_eq!(spoiled["status"]["message"], "spoiled");
            rig.wait("pods", name, |pod| pod["status"]["message"] != "spoiled")
                .await;
        });
        join_all(repairs).await;
    }

    async fn run_a_new_pod(&self, provider: Provider) {
        let rig = self.site.home();
        let name = format!("{}-{}", self.site.name_of(provider), self.barriers);
        pods::create(&self.site, provider, &name, json!({})).await;
        rig.wait("pods", &name, |pod| phase(pod) == "Running").await;
        rig.delete("pods", &name, None).await;
    }
}

async fn run_of(rig: &Rig, name: &str) -> Run {
    let pod = rig.get("pods", name).await;
    assert_eq!(phase(&pod), "Running", "{name}: {}", pod["status"]);

    // Its probes come and go, so only the process that the script ends in is counted.
    let is_sleep = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n")
    };
    let app = text(&pod["metadata"]["labels"]["app"]);
    let pid = eventually(async || {
        let mut sleeping = rig.pod_processes(app);
        sleeping.retain(is_sleep);
        match sleeping[..] {
            [pid] => Ok(pid),
            _ => Err(format!("{name} runs as {sleeping:?}")),
        }
    })
    .await;

    let container = &pod["status"]["containerStatuses"][0];
    Run {
        pod_uid: uid_of(&pod).to_owned(),
        restart_count: container["restartCount"].clone(),
        state: container["state"].clone(),
        pid,
    }
}
