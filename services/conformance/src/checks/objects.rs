//! ObjectProvider.

use farnode_proto::{
    object::{Key, Kind},
    provider::{
        ApplyObjectRequest,
        Capability::{Claims, ConfigMaps, Secrets, Services},
        DeleteObjectRequest,
    },
};
use serde_json::json;
use tonic::{Code, Status};

use super::{Check, Need::*};
use crate::{
    probe::{Probe, Stop, Verdict, refused, require},
    sample::new_uid,
    target::Made,
};

pub const ALL: &[Check] = &[
    check!(
        undeclared_objects,
        [],
        "An object of a kind that is not declared gets UNIMPLEMENTED."
    ),
    check!(
        objects_config_map,
        [Has(ConfigMaps)],
        "A ConfigMap's digest shows once it is applied, and it goes when deleted."
    ),
    check!(
        objects_secret,
        [Has(Secrets)],
        "A Secret's digest shows once it is applied, and it goes when deleted."
    ),
    check!(
        objects_service,
        [Has(Services)],
        "A Service's digest shows once it is applied, and it goes when deleted."
    ),
    check!(
        objects_claim,
        [Has(Claims)],
        "A claim's digest shows once it is applied, and it goes when deleted."
    ),
    check!(
        objects_must_exist,
        [Has(Claims)],
        "With `must_exist`, an unknown claim gets FAILED_PRECONDITION, not new storage."
    ),
    check!(
        objects_delete_unknown,
        [],
        "Deleting an unknown key succeeds."
    ),
    check!(
        objects_malformed_key,
        [],
        "A malformed key gets INVALID_ARGUMENT."
    ),
    check!(
        fencing_objects,
        [],
        "ApplyObject and DeleteObject with a stale fencing token get ABORTED."
    ),
];

const KINDS: [Kind; 4] = [
    Kind::ConfigMap,
    Kind::Secret,
    Kind::Service,
    Kind::PersistentVolumeClaim,
];

fn sample(probe: &Probe, kind: Kind) -> ApplyObjectRequest {
    let (uid, namespace) = (new_uid(), &probe.target.args.pods.namespace);
    let name = format!("{}-{}", probe.name, &uid[..5]);
    let (mut object, key) = match kind {
        Kind::PersistentVolumeClaim => (
            json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}}),
            Key::claim(namespace, &name, &uid),
        ),
        Kind::Service => (
            json!({"spec": {"ports": [{"port": 80}]}}),
            Key::new(kind, namespace, &name),
        ),
        _ => (
            json!({"data": {"key": "b25l"}}),
            Key::new(kind, namespace, &name),
        ),
    };
    (object["apiVersion"], object["kind"]) = (kind.api_version().into(), kind.to_string().into());
    object["metadata"] = json!({"namespace": namespace, "name": name, "uid": uid});
    let (key, digest, manifest_json) = (key.to_string(), "first".to_owned(), object.to_string());
    ApplyObjectRequest {
        key,
        uid,
        digest,
        manifest_json,
        ..Default::default()
    }
}

/// One of the first kind that is declared.
fn any_sample(probe: &Probe) -> Verdict<ApplyObjectRequest> {
    let kind = KINDS.into_iter().find(|kind| probe.can(kind.capability()));
    kind.map(|kind| sample(probe, kind))
        .ok_or(Stop::Skip("no kind of object is declared".to_owned()))
}

async fn apply(probe: &Probe, object: &ApplyObjectRequest) -> Result<(), Status> {
    let ApplyObjectRequest {
        key,
        digest,
        fencing_token,
        ..
    } = object;
    if key.parse::<Key>().is_ok() {
        probe.made(Made::Object(key.clone()));
    }
    let sent = format!("ApplyObject key={key:?} digest={digest:?} fencing_token={fencing_token}");
    probe
        .call(sent, object.clone(), async |request| {
            probe.objects().apply_object(request).await
        })
        .await
        .map(drop)
}

async fn delete(probe: &Probe, key: &str, fencing_token: u64) -> Result<(), Status> {
    let request = DeleteObjectRequest {
        key: key.to_owned(),
        fencing_token,
    };
    probe
        .call(format!("{request:?}"), request, async |request| {
            probe.objects().delete_object(request).await
        })
        .await
        .map(drop)
}

async fn undeclared_objects(probe: &Probe) -> Verdict {
    let undeclared: Vec<_> = KINDS
        .into_iter()
        .filter(|kind| !probe.can(kind.capability()))
        .collect();
    for kind in &undeclared {
        refused(
            apply(probe, &sample(probe, *kind)).await,
            Code::Unimplemented,
        )?;
    }
    if undeclared.is_empty() {
        Err(Stop::Skip("every kind is declared".to_owned()))
    } else {
        Ok(())
    }
}

async fn is_kept(probe: &Probe, kind: Kind) -> Verdict {
    let (mut object, mut watch) = (sample(probe, kind), probe.watch_objects().await?);
    for digest in ["first", "first", "second"] {
        object.digest = digest.to_owned();
        apply(probe, &object).await?;
        let snapshot = probe.watch_objects().await?;
        let shown = snapshot
            .items
            .get(&object.key)
            .is_some_and(|copy| copy.digest == digest);
        require(
            shown,
            format_args!("a snapshot where it is {}", snapshot.show(&object.key)),
        )?;
    }
    watch
        .until(&object.key, "changed", |copy| copy.digest == "second")
        .await?;
    delete(probe, &object.key, 0).await?;
    watch.gone(&object.key).await
}

async fn objects_config_map(probe: &Probe) -> Verdict {
    is_kept(probe, Kind::ConfigMap).await
}

async fn objects_secret(probe: &Probe) -> Verdict {
    is_kept(probe, Kind::Secret).await
}

async fn objects_service(probe: &Probe) -> Verdict {
    is_kept(probe, Kind::Service).await
}

async fn objects_claim(probe: &Probe) -> Verdict {
    is_kept(probe, Kind::PersistentVolumeClaim).await
}

async fn objects_must_exist(probe: &Probe) -> Verdict {
    let claim = ApplyObjectRequest {
        must_exist: true,
        ..sample(probe, Kind::PersistentVolumeClaim)
    };
    refused(apply(probe, &claim).await, Code::FailedPrecondition)
}

async fn objects_delete_unknown(probe: &Probe) -> Verdict {
    Ok(delete(probe, &any_sample(probe)?.key, 0).await?)
}

async fn objects_malformed_key(probe: &Probe) -> Verdict {
    let object = any_sample(probe)?;
    let key = object.key.split('/').next().unwrap_or_default().to_owned();
    refused(
        apply(
            probe,
            &ApplyObjectRequest {
                key: key.clone(),
                ..object
            },
        )
        .await,
        Code::InvalidArgument,
    )?;
    refused(delete(probe, &key, 0).await, Code::InvalidArgument)
}

async fn fencing_objects(probe: &Probe) -> Verdict {
    let object = any_sample(probe)?;
    // ABORTED if a real leader has been here.
    let _ = delete(probe, &any_sample(probe)?.key, 2).await;
    refused(delete(probe, &object.key, 1).await, Code::Aborted)?;
    refused(
        apply(
            probe,
            &ApplyObjectRequest {
                fencing_token: 1,
                ..object
            },
        )
        .await,
        Code::Aborted,
    )
}
