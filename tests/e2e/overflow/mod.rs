//! Overflow. Each test has a pool of nodes: one at home, and one for each of three providers.

mod limits;
mod placing;
mod returning;

use farnode_proto::provider as proto;

use crate::harness::*;

pub struct OverflowPool {
    pub rig: Rig,
    home: Mock,
    a: Mock,
    b: Mock,
    /// The operator does not list this one.
    _unlisted: Mock,
}

impl OverflowPool {
    async fn new(name: &str, home_cpus: u32) -> Self {
        Self::on(Rig::new(name).await, home_cpus).await
    }

    /// No taint service runs yet, and the namespace has not opted in.
    pub async fn on(rig: Rig, home_cpus: u32) -> Self {
        let names = ["", "-a", "-b", "-c"].map(|suffix| format!("{}{suffix}", rig.name));
        let pool = Self {
            home: rig.mock(&names[0]).await,
            a: rig.mock(&names[1]).await,
            b: rig.mock(&names[2]).await,
            _unlisted: rig.mock(&names[3]).await,
            rig,
        };
        pool.a.script().info.refused_fields = vec!["hostPID".into()];
        pool.home.ledger.offer(pool.node("", home_cpus));
        pool.a.ledger.offer(pool.node("-a", 64));
        pool.b.ledger.offer(pool.node("-b", 64));
        pool._unlisted.ledger.offer(pool.node("-c", 1000));

        let untainted = format!("--untainted-provider {}", names[0]);
        let providers = names.each_ref().map(String::as_str);
        pool.rig.services(&providers, &untainted, "");
        for name in providers {
            let taints = usize::from(name != names[0]);
            pool.rig
                .wait("nodes", name, |node| {
                    is_ready(node) && items(&node["spec"]["taints"]).len() == taints
                })
                .await;
        }
        pool
    }

    fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.rig.name)
    }

    fn node(&self, suffix: &str, cpus: u32) -> proto::Node {
        let mut node = node(&self.name(suffix));
        node.capacity.insert("cpu".into(), cpus.to_string());
        node.labels.insert("pool".into(), self.name(""));
        node
    }

    pub async fn resize_home(&self, cpus: u32) {
        self.home.ledger.offer(self.node("", cpus));
        let has_size =
            |node: &Value| node["status"]["allocatable"]["cpu"] == json!(cpus.to_string());
        self.rig.wait("nodes", &self.rig.name, has_size).await;
    }

    pub fn provider_flags(&self) -> String {
        let name = &self.rig.name;
        format!("--overflow --overflow-provider {name}-a --overflow-provider {name}-b")
    }

    /// Its placeholders are in a namespace of their own.
    async fn taint(&self, flags: &str) {
        let placeholders = self.name("-placeholders");
        self.rig.namespace(&placeholders).await;
        let providers = self.provider_flags();
        let flags = format!("{providers} --placeholder-namespace {placeholders} {flags}");
        self.rig.taint(&flags).await;
    }

    /// Opts in. To other tests' taint services, the providers that it names are a mistake.
    pub async fn enable(&self, annotations: Value) {
        let name = &self.rig.name;
        let defaults = json!({
            "farnode.dev/overflow-to": format!("{name}-a,{name}-b"),
            "farnode.dev/overflow-after": "0s",
        });
        let metadata = json!({
            "labels": {"farnode.dev/overflow": "enabled"},
            "annotations": merged(defaults, annotations),
        });
        self.rig
            .patch("namespaces", name, json!({"metadata": metadata}))
            .await;
    }

    /// A template for one CPU, with no toleration. Its selector keeps it off other tests' nodes.
    fn template(&self, app: &str) -> Value {
        let container =
            json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": "1"}}});
        json!({
            "metadata": {"labels": {"app": app}},
            "spec": {"containers": [container], "nodeSelector": {"pool": self.rig.name}},
        })
    }

    async fn pod(&self, name: &str, patch: Value) {
        let named = merged(self.template(name), json!({"metadata": {"name": name}}));
        self.rig.create("pods", merged(named, patch)).await;
    }

    pub async fn deploy(&self, app: &str, replicas: u32) {
        let spec = json!({"replicas": replicas});
        self.rig
            .workload("deployments", app, self.template(app), spec)
            .await;
    }

    async fn scale(&self, app: &str, replicas: u32) {
        let patch = json!({"spec": {"replicas": replicas}});
        self.rig.patch("deployments", app, patch).await;
    }

    /// Waits until so many of the app's pods serve at home, at a and at b, and none elsewhere.
    pub async fn wait_for_spread(&self, app: &str, wanted: [usize; 3]) -> Vec<Value> {
        eventually(async || {
            let mut pods = self
                .rig
                .list("pods", &format!("labelSelector=app={app}"))
                .await;
            pods.retain(is_serving);
            let spread = ["", "-a", "-b", "-c"].map(|suffix| {
                let node = self.name(suffix);
                pods.iter()
                    .filter(|pod| pod["spec"]["nodeName"] == node)
                    .count()
            });
            if spread[..3] == wanted && spread[3] == 0 {
                return Ok(pods);
            }
            Err(format!("{app} is spread as {spread:?}"))
        })
        .await
    }

    /// Waits for an Event with these words about an object whose name begins so.
    pub async fn wait_for_event(&self, about: &str, reason: &str, words: &str) {
        let query = format!("fieldSelector=reason={reason}");
        eventually(async || {
            let mut events = self.rig.list("/api/v1/events", &query).await;
            events.retain(|event| {
                let object = &event["involvedObject"];
                text(&object["name"]).starts_with(about)
                    && [&self.rig.name, ""].contains(&text(&object["namespace"]))
            });
            let messages: Vec<_> = events.iter().map(|event| text(&event["message"])).collect();
            if messages.iter().any(|message| message.contains(words)) {
                return Ok(());
            }
            Err(format!("no {words:?} in {messages:?}"))
        })
        .await;
    }
}

fn is_serving(pod: &Value) -> bool {
    is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null()
}

fn is_granted(pod: &Value) -> bool {
    pod["spec"]["tolerations"]
        .to_string()
        .contains("virtual-kubelet.io/provider")
}
