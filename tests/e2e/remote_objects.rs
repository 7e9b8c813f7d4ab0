//! The objects that follow pods into a second cluster.

use crate::harness::*;

#[tokio::test]
async fn config_maps_and_secrets_stay_in_step_and_an_idle_pair_writes_nothing() {
    let mut pair = Pair::new("far-step").await;
    let _mock = pair.mock().await;
    let at_home = Proxy::before(&mut pair.home).await;
    let afar = Proxy::before(&mut pair.remote).await;
    pair.credentials = pair.remote.kubeconfig.clone();
    let controllers = "--enable-controllers 'servicecontrollers, ,Typo'";
    pair.join("", "", controllers).await;
    let home = &pair.home;
    let remote = &pair.remote;
    home.wait_for_log("sync", "Typo").await;
    let map = home
        .create(
            "configmaps",
            json!({"metadata": {"name": "map"}, "data": {"k": "1"}, "binaryData": {"b": "/w=="}}),
        )
        .await;
    let sealed = |kind: &str, value: &str| json!({"metadata": {"name": "sealed"}, "type": kind, "data": {"k": value}});
    // Only the first is immutable: a sync that runs would not see such a one replaced.
    let immutable = merged(sealed("Opaque", "MQ=="), json!({"immutable": true}));
    home.create("secrets", immutable).await;
    let pull = home.create("secrets", json!({"metadata": {"name": "pull"}, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}})).await;
    home.create(
        "services",
        json!({"metadata": {"name": "idle"}, "spec": {"selector": {"app": "a"}, "ports": [{"port": 80}]}}),
    )
    .await;
    let sources = json!([{"configMap": {"name": "map"}}, {"secret": {"name": "sealed"}}, {"secret": {"name": "later", "optional": true}}]);
    let spec = json!({"spec": {"imagePullSecrets": [{"name": "pull"}], "volumes": [{"name": "v", "projected": {"sources": sources}}]}});
    let a = home.pod("a", spec.clone()).await;
    let b = home.pod("b", spec).await;
    home.wait_all("pods", "", |pods| pods.iter().all(is_ready))
        .await;
    let creations = afar.requests(&["POST", "/far-step/"]);
    let first_pod = creations
        .iter()
        .position(|line| line.ends_with("/pods"))
        .unwrap();
    let before_it = |kinds| {
        creations[..first_pod]
            .iter()
            .filter(|line| line.ends_with(kinds))
            .count()
    };
    assert!(
        before_it("/configmaps") >= 2 && before_it("/secrets") >= 3,
        "{creations:?}"
    );
    let value = async |uid: &str, kinds: &str, wanted: &str| {
        pair.copy(kinds, uid, |copy| copy["data"]["k"] == wanted)
            .await
    };
    let copy = value(uid_of(&map), "configmaps", "1").await;
    assert!(name_of(&copy).starts_with("map-") && copy["binaryData"] == map["binaryData"]);
    assert_eq!(
        pair.copy("secrets", uid_of(&pull), Value::is_object).await["type"],
        pull["type"]
    );

    home.patch("configmaps", "map", json!({"data": {"k": "2"}}))
        .await;
    value(uid_of(&map), "configmaps", "2").await;
    remote
        .patch(
            "configmaps",
            name_of(&copy),
            json!({"data": {"k": "vandal"}, "immutable": true}),
        )
        .await;
    value(uid_of(&map), "configmaps", "2").await;
    let unmarked = json!({"data": {"k": "vandal"}, "metadata": {"annotations": null}});
    remote.patch("configmaps", name_of(&copy), unmarked).await;
    value(uid_of(&map), "configmaps", "2").await;
    remote.delete("configmaps", name_of(&copy), None).await;
    value(uid_of(&map), "configmaps", "2").await;
    let later = home
        .create(
            "secrets",
            json!({"metadata": {"name": "later"}, "data": {"k": "Mw=="}}),
        )
        .await;
    value(uid_of(&later), "secrets", "Mw==").await;

    // What changes while either is down is caught up.
    for (down, edit, kind) in [
        ("sync", "3", "example.com/a"),
        ("far-step", "4", "example.com/b"),
    ] {
        home.kill(down);
        home.patch("configmaps", "map", json!({"data": {"k": edit}}))
            .await;
        home.delete("secrets", "sealed", None).await;
        let again = home.create("secrets", sealed(kind, "Mg==")).await;
        remote
            .delete(
                "secrets",
                name_of(&pair.copy("secrets", &a, Value::is_object).await),
                None,
            )
            .await;
        home.restart(down);
        value(uid_of(&map), "configmaps", edit).await;
        assert_eq!(value(uid_of(&again), "secrets", "Mg==").await["type"], kind);
        pair.copy("secrets", &a, Value::is_object).await;
    }

    // Neither a restart nor a few comparisons write anything. Comparisons begin only now, so that
    // none can have made up for a change that was missed above.
    home.sync(&["far-step"], &format!("--object-resync 1s {controllers}"));
    home.round_trip().await;
    remote
        .wait_all("secrets", "", |secrets| secrets.len() == 5)
        .await;
    remote.wait_all("pods", "", |pods| pods.len() == 2).await;
    let writes = || {
        let all = [&at_home, &afar].map(|proxy| {
            ["POST", "PUT", "PATCH", "DELETE"]
                .map(|verb| proxy.requests(&[verb]))
                .concat()
        });
        Vec::from_iter(
            all.concat()
                .into_iter()
                .filter(|line| !line.contains("/leases") && !line.contains("probe-")),
        )
    };
    let settle = async || {
        let earlier = home.log("sync").matches("comparing").count();
        until("three comparisons", async || {
            home.log("sync").matches("comparing").count() > earlier + 3
        })
        .await;
    };
    settle().await;
    let before = writes();
    ["sync", "far-step"]
        .into_iter()
        .for_each(|name| home.restart(name));
    settle().await;
    assert_eq!(writes(), before);

    // With PVControllers off, a pod with a claim says so at once.
    home.pod(
        "claims",
        json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}}),
    )
    .await;
    assert!(
        home.event("claims", "ProviderUnsupported")
            .await
            .contains("PVControllers")
    );

    home.delete("pods", "a", None).await;
    pair.copy("secrets", &a, Value::is_null).await;
    settle().await;
    assert!(
        is_ready(&pair.copy("pods", &b, Value::is_object).await)
            && remote.get("configmaps", name_of(&copy)).await.is_object()
    );
    home.kill("sync");
    home.delete("pods", "b", Some(0)).await;
    home.restart("sync");
    pair.wait_until_clean().await;

    // Somebody else's object under our name is neither changed nor mounted.
    let theirs = remote
        .create(
            "configmaps",
            json!({"metadata": {"name": name_of(&copy)}, "data": {"k": "theirs"}}),
        )
        .await;
    home.script(
        "c",
        "",
        json!({"envFrom": [{"configMapRef": {"name": "map", "optional": true}}]}),
        json!({}),
    )
    .await;
    assert!(
        home.event("c", "FailedMirror")
            .await
            .contains("is not ours")
    );
    home.delete("configmaps", "map", None).await;
    assert!(
        home.event("c", "ProviderNotReady")
            .await
            .contains("is not ours")
    );
    assert_eq!(
        (
            remote.get("configmaps", name_of(&copy)).await,
            remote.list("pods", "").await
        ),
        (theirs, vec![])
    );
}

#[tokio::test]
async fn services_are_shared_with_their_home_backends_unless_they_opt_out_or_clash() {
    let pair = Pair::new("far-svc").await;
    let _mock = pair.mock().await;
    let home = &pair.home;
    let remote = &pair.remote;
    remote.namespace("far-svc").await;
    let service = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": merged(json!({"selector": {"app": "x"}, "ports": [{"port": 80}]}), spec)});
    let theirs = [
        remote.create("services", service("a", json!({}))).await,
        remote.create("services", service("clash", json!({}))).await,
    ];
    let unshared = json!({"metadata": {"annotations": {"farnode.dev/mirror": "false"}}});
    let shared = service("b", json!({"type": "LoadBalancer"}));
    home.create(
        "services",
        merged(service("a", json!({})), unshared.clone()),
    )
    .await;
    let b = home.create("services", shared.clone()).await;
    home.create("services", service("clash", json!({}))).await;
    home.create(
        "services",
        service("headless", json!({"clusterIP": "None"})),
    )
    .await;
    for name in ["a", "b", "clash", "headless"] {
        let endpoints = json!([{"addresses": ["192.0.2.7"], "nodeName": "real", "hostname": "h"}, {"addresses": ["192.0.2.8"], "nodeName": "far-svc"}]);
        let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": name}});
        home.create(
            "endpointslices",
            json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": [{"port": 80}]}),
        )
        .await;
    }
    pair.join("", "", "").await;
    let copy = pair
        .copy("pods", &home.pod("x", json!({})).await, is_ready)
        .await;
    let slices = async |expected: &[&str]| {
        let services = |slices: &[Value]| {
            Vec::from_iter(slices.iter().map(|slice| {
                text(&slice["metadata"]["labels"]["kubernetes.io/service-name"]).to_owned()
            }))
        };
        remote
            .wait_all(
                "endpointslices",
                "labelSelector=endpointslice.kubernetes.io/managed-by=farnode.dev",
                |slices| services(slices) == expected,
            )
            .await
    };
    assert!(
        home.event("clash", "FailedMirror")
            .await
            .contains("is not ours")
    );
    assert!(
        home.event("x", "RemoteServiceClash")
            .await
            .contains("a, clash")
    );
    assert_eq!(
        slices(&["b", "headless"]).await[1]["endpoints"],
        json!([{"addresses": ["192.0.2.7"], "conditions": {}, "hostname": "h"}])
    );
    assert_eq!(
        remote.get("services", "headless").await["spec"]["clusterIP"],
        "None"
    );
    let spec = remote.get("services", "b").await["spec"].take();
    assert!(
        spec["type"] == "ClusterIP"
            && spec["selector"]
                .as_object()
                .unwrap()
                .iter()
                .all(|(key, value)| copy["metadata"]["labels"][key] == *value)
    );

    home.patch(
        "services",
        "b",
        json!({"spec": {"ports": [{"$patch": "replace"}, {"port": 81}]}}),
    )
    .await;
    assert_eq!(
        remote
            .wait("services", "b", |copy| copy["spec"]["ports"][0]["port"]
                == 81)
            .await["spec"]["clusterIP"],
        spec["clusterIP"]
    );
    remote.delete("services", "headless", None).await;
    remote.wait("services", "headless", Value::is_object).await;
    home.kill("sync");
    home.kubectl("delete service headless").await.ok();
    home.create("services", service("headless", json!({})))
        .await;
    home.restart("sync");
    remote
        .wait("services", "headless", |copy| {
            copy.is_object() && copy["spec"]["clusterIP"] != "None"
        })
        .await;
    assert_eq!(
        home.patch("services", "b", unshared).await["spec"]["selector"],
        b["spec"]["selector"]
    );
    remote.wait("services", "b", Value::is_null).await;
    slices(&["headless"]).await;

    home.delete("pods", "x", None).await;
    pair.wait_until_clean().await;
    assert_eq!(
        [
            remote.get("services", "a").await,
            remote.get("services", "clash").await
        ],
        theirs
    );
}

#[tokio::test]
async fn claims_get_remote_storage_that_only_their_own_deletion_ends() {
    let (pair, _mock) = Pair::with_mock(
        "far-disk",
        "--storage-class farnode=far-disk-fast,far-disk=far-disk-slow",
        "",
    )
    .await;
    let home = &pair.home;
    let remote = &pair.remote;
    let claims = "persistentvolumeclaims";
    let class = json!({"metadata": {"name": "far-disk"}, "provisioner": "farnode.dev/provider", "volumeBindingMode": "WaitForFirstConsumer"});
    home.create("/apis/storage.k8s.io/v1/storageclasses", class)
        .await;
    let volume = |name: &str| {
        let spec = json!({"storageClassName": name, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/none"}});
        json!({"metadata": {"name": name}, "spec": spec})
    };
    let claim = async |name: &str, class: &str| {
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        uid_of(
            &home
                .create(
                    claims,
                    json!({"metadata": {"name": name, "annotations": {"example.com/backup": name}}, "spec": spec}),
                )
                .await,
        )
        .to_owned()
    };
    let mounting = |names: &[&str]| json!({"spec": {"volumes": Vec::from_iter(names.iter().map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}})))}});
    let state = async |name: &str, wanted: &str| {
        home.wait(claims, name, |claim| {
            claim["metadata"]["annotations"]["farnode.dev/claim-state"] == wanted
        })
        .await
    };
    let one = claim("one", "farnode").await;
    let two = claim("two", "far-disk").await;
    let pod = merged(
        merged(home.template("p", ""), mounting(&["one", "two"])),
        json!({"metadata": {"name": "p"}}),
    );
    home.create("pods", pod.clone()).await;
    state("one", "Pending").await;
    for class in ["far-disk-fast", "far-disk-slow"] {
        remote.create("persistentvolumes", volume(class)).await;
    }
    home.wait("pods", "p", is_ready).await;
    let placeholder = home
        .get(
            "persistentvolumes",
            text(&state("one", "Bound").await["spec"]["volumeName"]),
        )
        .await;
    assert!(
        placeholder["spec"]["hostPath"].is_null()
            && placeholder["spec"]["nodeAffinity"]
                .to_string()
                .contains("\"far-disk\"")
    );
    let copies = [
        pair.copy(claims, &one, Value::is_object).await,
        pair.copy(claims, &two, Value::is_object).await,
    ];
    for (copy, expected) in copies
        .iter()
        .zip([["far-disk-fast", "one"], ["far-disk-slow", "two"]])
    {
        assert_eq!(
            [
                &copy["spec"]["storageClassName"],
                &copy["metadata"]["annotations"]["example.com/backup"]
            ],
            expected
        );
    }

    home.delete("pods", "p", None).await;
    home.wait("pods", "p", Value::is_null).await;
    home.create("pods", pod).await;
    home.wait("pods", "p", is_ready).await;
    assert_eq!(
        uid_of(&pair.copy(claims, &one, Value::is_object).await),
        uid_of(&copies[0])
    );

    // One is deleted while sync is down, and the other vanishes without our seeing its deletion.
    home.delete("pods", "p", None).await;
    home.wait("pods", "p", Value::is_null).await;
    home.kill("sync");
    home.delete(claims, "one", None).await;
    home.patch(
        claims,
        "two",
        json!({"metadata": {"$deleteFromPrimitiveList/finalizers": ["farnode.dev/claim"]}}),
    )
    .await;
    home.delete(claims, "two", None).await;
    home.wait(claims, "two", Value::is_null).await;
    home.restart("sync");
    home.wait(claims, "one", Value::is_null).await;
    pair.copy(claims, &one, Value::is_null).await;
    home.wait("persistentvolumes", name_of(&placeholder), Value::is_null)
        .await;

    // A new claim of the old name gets storage of its own, which is never made twice.
    let new = claim("two", "far-disk").await;
    home.create(
        "pods",
        merged(
            merged(home.template("q", ""), mounting(&["two"])),
            json!({"metadata": {"name": "q"}}),
        ),
    )
    .await;
    state("two", "Pending").await;
    home.delete("pods", "q", None).await;
    remote
        .delete(
            claims,
            name_of(&pair.copy(claims, &new, Value::is_object).await),
            None,
        )
        .await;
    state("two", "Lost").await;
    home.pod("r", mounting(&["two"])).await;
    assert!(
        home.event("r", "FailedMirror")
            .await
            .contains("its storage is gone")
    );

    home.create("persistentvolumes", volume("far-disk-local"))
        .await;
    claim("local", "far-disk-local").await;
    home.pod("s", mounting(&["local"])).await;
    assert!(
        home.event("s", "ProviderUnsupported")
            .await
            .contains("bound to the volume far-disk-local")
    );
    let left = remote.list(claims, "").await;
    assert!(
        left.len() == 1
            && uid_of(&left[0]) == uid_of(&copies[1])
            && left[0]["metadata"]["deletionTimestamp"].is_null(),
        "{left:?}"
    );
}

#[tokio::test]
async fn the_secret_of_a_pod_that_admission_refuses_never_leaves() {
    let (pair, _mock) = Pair::with_mock("far-unfit", "", "").await;
    let home = &pair.home;
    let copies = pair.remote.history("secrets", "").await;
    let mut secret_uids = Vec::new();
    for (name, cpu, outcome) in [("unfit", "100000", "Failed"), ("fit", "1m", "Running")] {
        let secret = json!({"metadata": {"name": name}, "stringData": {"key": "value"}});
        secret_uids.push(uid_of(&home.create("secrets", secret).await).to_owned());
        let container = json!({
            "envFrom": [{"secretRef": {"name": name}}],
            "resources": {"requests": {"cpu": cpu}},
        });
        home.script(name, "true", container, json!({})).await;
        home.wait("pods", name, |pod| phase(pod) == outcome).await;
    }

    let is_copy_of = |copy: &Value, index: usize| {
        copy["metadata"]["labels"]["farnode.dev/origin-uid"] == secret_uids[index]
    };
    copies.wait(|copy| is_copy_of(copy, 1)).await;
    assert!(!copies.states().iter().any(|copy| is_copy_of(copy, 0)));
}
