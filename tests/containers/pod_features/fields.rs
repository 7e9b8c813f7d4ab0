//! Host names, image volumes and ports.

use super::*;

pub async fn host_names_are_a_kubelets(rig: &Rig) {
    let script = "hostname; grep -v local[h]ost /etc/hosts | grep -E 'host-|other' | tr '\\t' ' ' \
                  | cut -d' ' -f2-";
    let named = |name: &str, fields: Value| Pod::shell(name, script).spec(fields);
    let full = |host: &str| format!("{host}.sub.{}.svc.cluster.local", rig.name);
    let fqdn = json!({"hostname": "host-b", "subdomain": "sub", "setHostnameAsFQDN": true});
    let long = format!("host-{}-cut", "x".repeat(57));
    rig.assert_outcomes(&[
        (
            named("host-a", json!({"subdomain": "sub"})),
            &format!("host-a\n{} host-a", full("host-a")),
        ),
        (
            named("fqdn", fqdn),
            &format!("{0}\n{0} host-b", full("host-b")),
        ),
        (
            named("override", json!({"hostnameOverride": "other.test"})),
            "other.test\nother.test",
        ),
        (named(&long, json!({})), &format!("{0}\n{0}", &long[..62])),
    ])
    .await;
}

pub async fn an_image_is_a_volume(rig: &Rig) {
    let layer = Layer::new().file("models/small", "weights");
    let image = PUBLIC.push(
        &format!("{}/model:1", rig.name),
        &Image::empty().layer(layer.gzip()),
    );
    let mounts = json!([
        {"name": "data", "mountPath": "/data"},
        {"name": "data", "mountPath": "/part", "subPath": "models"},
    ]);
    let script = "cat /data/models/small /part/small; touch /data/new 2>/dev/null || echo ' ro'";
    let with = |name: &str, image: &str| {
        Pod::shell(name, script)
            .data_volume(json!({"image": {"reference": image}}))
            .container(json!({"volumeMounts": mounts}))
    };
    rig.launch(with("no-model", "absent:1")).await;
    assert_eq!(rig.run(with("model", &image)).await, "weightsweights ro");
    assert_contains(
        &rig.waiting("no-model", "ImagePullBackOff").await,
        "absent:1",
    );
}

pub async fn no_other_pod_answers_a_probe(rig: &Rig) {
    rig.launch_ready(Pod::nginx("old-server")).await;
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
    rig.launch(Pod::idle("rolled").container(probe)).await;
    rig.event_saying("rolled", "Unhealthy", "refused").await;
    assert!(!is_ready(&rig.get("pods", "rolled").await));
}
