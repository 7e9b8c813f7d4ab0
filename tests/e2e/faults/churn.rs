//! Keeps Jobs, Deployments and StatefulSets coming and going on both providers.

use std::{sync::Mutex, time::Duration};

use super::{PROVIDERS, witness::Witness};
use crate::harness::*;

const MOST_JOBS: usize = 10;

fn template(rig: &Rig, witness: &Mutex<Witness>, app: &str, provider: &str, seconds: u32) -> Value {
    let spec = json!({
        "containers": [witness.lock().unwrap().container(seconds)],
        "nodeSelector": {"farnode.dev/provider": provider},
    });
    merged(rig.template(app, ""), json!({"spec": spec}))
}

pub async fn begin(rig: &Rig, witness: &Mutex<Witness>) {
    rig.create(
        "secrets",
        json!({"metadata": {"name": "shared"}, "stringData": {"A": "0"}}),
    )
    .await;
    for provider in PROVIDERS {
        for (kinds, app) in [
            ("deployments", "web"),
            ("statefulsets", "db"),
            ("deployments", "steady"),
        ] {
            let name = format!("{app}-{provider}");
            let spec = json!({"replicas": 2, "revisionHistoryLimit": 1});
            rig.workload(
                kinds,
                &name,
                template(rig, witness, &name, provider, 86_400),
                spec,
            )
            .await;
        }
    }
}

/// For ever. Requests may fail: the API server is among the victims.
pub async fn run(rig: &Rig, witness: &Mutex<Witness>, mut random: fastrand::Rng) {
    let patch = async |kinds, name: String, patch| {
        rig.request(
            "PATCH",
            &format!("{}/{name}", rig.path(kinds)),
            "merge-patch+json",
            patch,
        )
        .await
    };
    let list = async |kinds, query| {
        rig.request(
            "GET",
            &format!("{}?{query}", rig.path(kinds)),
            "json",
            Value::Null,
        )
        .await
        .unwrap_or_default()["items"]
            .take()
    };
    loop {
        tokio::time::sleep(Duration::from_millis(400)).await;
        let provider = random.choice(PROVIDERS).unwrap();
        let stamp = random.u32(..).to_string();
        let _ = match random.u8(..12) {
            0 => {
                patch(
                    "deployments",
                    format!("web-{provider}"),
                    json!({"spec": {"replicas": random.u8(1..4)}}),
                )
                .await
            }
            1 => {
                patch(
                    "deployments",
                    format!("web-{provider}"),
                    json!({"spec": {"template": {"metadata": {"labels": {"release": stamp}}}}}),
                )
                .await
            }
            2 => {
                patch(
                    "statefulsets",
                    format!("db-{provider}"),
                    json!({"spec": {"replicas": random.u8(1..4)}}),
                )
                .await
            }
            3 => {
                patch(
                    "secrets",
                    "shared".to_owned(),
                    json!({"stringData": {"A": stamp}}),
                )
                .await
            }
            4..=6 => {
                let pods = list(
                    "pods",
                    "labelSelector=app%20notin%20(steady-near,steady-far)",
                )
                .await;
                let Some(pod) = random.choice(items(&pods)) else {
                    continue;
                };
                let force = random.u8(..4) == 0;
                let mut options = json!({"preconditions": {"uid": uid_of(pod)}});
                if force {
                    witness
                        .lock()
                        .unwrap()
                        .forced
                        .insert(uid_of(pod).to_owned());
                    options["gracePeriodSeconds"] = json!(0);
                }
                rig.request(
                    "DELETE",
                    &format!("{}/{}", rig.path("pods"), name_of(pod)),
                    "json",
                    options,
                )
                .await
            }
            _ if items(&list("jobs", "").await).len() >= MOST_JOBS => continue,
            _ => {
                let pod = merged(
                    template(rig, witness, "job", provider, random.u32(..4)),
                    json!({"spec": {"restartPolicy": "Never"}}),
                );
                let spec =
                    json!({"template": pod, "ttlSecondsAfterFinished": 1, "backoffLimit": 0});
                rig.request(
                    "POST",
                    &rig.path("jobs"),
                    "json",
                    json!({"metadata": {"name": format!("job-{stamp}")}, "spec": spec}),
                )
                .await
            }
        };
    }
}
