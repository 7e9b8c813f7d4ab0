//! Pods that use most of what sync resolves, so that a change to any of it changes their digest.

use crate::{
    harness::*,
    installation::{Installation, Provider},
};

/// Prints the ConfigMap's value from the environment and from a volume, and goes on running.
pub const SERVER: &str = "echo $SETTING $(cat $FARNODE_ROOT/conf/key); exec sleep 3600";

/// What [`SERVER`] prints.
pub const SERVER_OUTPUT: &str = "one one\n";

/// Creates the objects that [`template`] names, and a Service for its service links.
pub async fn create_sources(rig: &Rig) {
    let config = json!({"metadata": {"name": "conf"}, "data": {"key": "one"}});
    rig.create("configmaps", config).await;

    let secret = json!({"metadata": {"name": "login"}, "stringData": {"password": "two"}});
    rig.create("secrets", secret).await;

    let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80}]});
    rig.create(
        "services",
        json!({"metadata": {"name": "web"}, "spec": spec}),
    )
    .await;
}

/// A pod template for the provider's node. Kubernetes adds a volume with a token to it.
pub fn template(site: &Installation, provider: Provider, app: &str, script: &str) -> Value {
    let mut template = site.home().template(app, script);
    let container = template["spec"]["containers"][0].take();

    let mut env = items(&container["env"]).to_vec();
    let setting = json!({"configMapKeyRef": {"name": "conf", "key": "key"}});
    env.extend([
        json!({"name": "SETTING", "valueFrom": setting}),
        json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
        json!({"name": "CPU", "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}),
        json!({"name": "EXPANDED", "value": "$(SETTING) at $(POD_IP)"}),
    ]);
    let succeed = json!({"exec": {"command": ["true"]}});
    let container = merged(
        container,
        json!({
            "env": env,
            "envFrom": [{"prefix": "LOGIN_", "secretRef": {"name": "login"}}],
            "ports": [{"name": "http", "containerPort": 8080}],
            "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}},
            "readinessProbe": merged(
                succeed.clone(),
                json!({"periodSeconds": 2, "timeoutSeconds": 600}),
            ),
            "lifecycle": {"preStop": succeed},
            "volumeMounts": [
                {"name": "conf", "mountPath": "/conf"},
                {"name": "login", "mountPath": "/login", "readOnly": true},
                {"name": "about", "mountPath": "/about"},
                {"name": "scratch", "mountPath": "/scratch"},
            ],
        }),
    );

    let labels_file = json!({"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}});
    let spec = json!({
        "nodeSelector": {"farnode.dev/provider": site.name_of(provider)},
        "initContainers": [{"name": "init", "image": "none", "command": ["true"]}],
        "containers": [container],
        "volumes": [
            {"name": "conf", "configMap": {"name": "conf"}},
            {"name": "login", "secret": {"secretName": "login", "defaultMode": 0o444}},
            {"name": "about", "downwardAPI": {"items": [labels_file]}},
            {"name": "scratch", "emptyDir": {}},
        ],
    });
    merged(template, json!({"spec": spec}))
}

/// Creates a pod that runs [`SERVER`], with a merge patch for its spec.
pub async fn create(site: &Installation, provider: Provider, name: &str, spec: Value) {
    let template = template(site, provider, name, SERVER);
    let pod = merged(template, json!({"metadata": {"name": name}, "spec": spec}));
    site.home().create("pods", pod).await;
}

/// Waits until `kubectl logs` shows what [`SERVER`] prints.
pub async fn wait_for_logs(rig: &Rig, pod: &str) {
    eventually(async || {
        let output = rig.kubectl(&format!("logs {pod} -c main")).await;
        if output.stdout == SERVER_OUTPUT {
            return Ok(());
        }
        Err(format!("the logs of {pod} are {output:?}"))
    })
    .await;
}
