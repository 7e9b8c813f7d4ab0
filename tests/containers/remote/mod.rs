//! Pods behind the cluster provider, with a container node in the remote.

mod copies;
mod policies;

use crate::fixtures::*;

/// One namespace, in both clusters of `dev --remote`.
struct BothSides {
    home: Rig,
    remote: Rig,
}

impl BothSides {
    async fn new(dev: &Dev, name: &str) -> Self {
        let home = dev.rig_in_cluster(name).await;
        let remote = dev.rig_in_remote(name).await;
        tokio::join!(home.namespace(name), remote.namespace(name));
        Self { home, remote }
    }

    /// Runs the pod on the node `remote`. Returns it and its copy, once both are ready.
    async fn run(&self, pod: Pod) -> (Value, Value) {
        self.home.create("pods", pod.manifest("remote")).await;
        let pod = self.home.wait("pods", &pod.name, is_ready).await;
        let copy = self.remote.copy("pods", uid_of(&pod), is_ready).await;
        (pod, copy)
    }

    /// Has the scheduler place a Deployment's pods on that node. Returns them once they are ready.
    async fn deploy(&self, app: &str, replicas: usize, spec: Value) -> Vec<Value> {
        let placement = json!({
            "nodeSelector": {"kubernetes.io/hostname": "remote"},
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
        });
        let pod = Pod::idle("").app(app).restart("Always");
        let mut template = pod.spec(placement).spec(spec).manifest("");
        template["metadata"]["name"].take();
        let replicas_field = json!({"replicas": replicas});
        self.home
            .workload("deployments", app, template, replicas_field)
            .await;

        let all_ready = |pods: &[Value]| pods.len() == replicas && pods.iter().all(is_ready);
        let query = format!("labelSelector=app={app}");
        self.home.wait_all("pods", &query, all_ready).await
    }
}

#[tokio::test]
async fn a_pod_in_the_remote_is_treated_as_at_home() {
    needs_root!();
    let dev = Dev::start(Rig::bare(&SHARED, "far").await, &["--remote"]).await;
    let sides = async |name| BothSides::new(&dev, name).await;
    let (spread, env, hook) =
        tokio::join!(sides("far-spread"), sides("far-env"), sides("far-hook"));
    let (size, net, budget) = tokio::join!(sides("far-size"), sides("far-net"), sides("far-pdb"));

    tokio::join!(
        copies::what_home_has_decided_is_not_imposed_again(spread),
        copies::our_variables_yield_to_the_pods_own(env),
        copies::what_the_remote_adds_shows_at_home(hook),
        copies::a_resize_arrives_or_says_why_not(size),
        policies::a_network_policy_is_there_before_its_pod(net),
        policies::a_budget_holds_against_a_drain(budget),
    );
    copies::a_debugger_gets_no_more_than_a_pod(sides("far-debug").await).await;
    copies::the_nodes_counter_outlasts_its_pods(sides("far-usage").await).await;
    copies::an_eviction_counts_though_it_shows_last(&dev, sides("far-end").await).await;
    dev.interrupt().await;
}
