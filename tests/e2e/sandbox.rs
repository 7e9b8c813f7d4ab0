//! What a process provider's container sees, with bubblewrap and without.

use farnode_dev::programs;

use crate::harness::*;

const SECRET: &str = "s3cr3t-marmalade";

fn never() -> Value {
    json!({"spec": {"restartPolicy": "Never"}})
}

/// Runs a script to its end, and returns what it printed.
async fn output_of(rig: &Rig, name: &str, script: &str, container: Value, patch: Value) -> String {
    let uid = rig
        .script(name, script, container, merged(never(), patch))
        .await;
    let pod = rig
        .wait("pods", name, |pod| {
            ["Succeeded", "Failed"].contains(&phase(pod))
        })
        .await;
    format!(
        "{}{}",
        rig.output(&uid, "main", 0),
        text(&pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"])
    )
}

fn files_holding(dir: &std::path::Path, words: &str) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let holds = |path: &std::path::Path| {
        path.is_file()
            && std::fs::read(path)
                .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(words))
    };
    entries
        .flat_map(|path| {
            if path.is_dir() && !path.is_symlink() {
                files_holding(&path, words)
            } else {
                Vec::from_iter(holds(&path).then_some(path))
            }
        })
        .collect()
}

async fn nested_mounts_belong_to_one_container(rig: &Rig) {
    for name in ["outer", "inner"] {
        rig.kubectl(&format!(
            "create configmap {name} --from-literal=a={name} --from-literal=b=-{name}"
        ))
        .await
        .ok();
    }
    let volumes = json!([{"name": "outer", "configMap": {"name": "outer"}}, {"name": "inner", "configMap": {"name": "inner"}}, {"name": "scratch", "emptyDir": {}}]);
    let outer = json!({"name": "outer", "mountPath": "/usr/share/farnode-test"});
    let inner = json!({"name": "inner", "mountPath": "/usr/share/farnode-test/a", "subPath": "a"});
    let scratch = json!({"name": "scratch", "mountPath": "/home"});
    let read = "cat $FARNODE_ROOT/usr/share/farnode-test/[ab] >> seen";
    let first = json!({"name": "first", "image": "none", "command": ["sh", "-c", read], "workingDir": "/home/new", "volumeMounts": [outer, inner, scratch]});
    let second = json!({"workingDir": "/home/new", "volumeMounts": [outer, scratch]});
    let output = output_of(
        rig,
        "nested",
        &format!("{read}; cat seen"),
        second,
        json!({"spec": {"initContainers": [first], "volumes": volumes}}),
    )
    .await;
    assert_eq!(output, "inner-outerouter-outer");
}

async fn volumes_follow_edits_and_secrets_go_with_the_pod(rig: &Rig) {
    nested_mounts_belong_to_one_container(rig).await;
    let data =
        json!({"metadata": {"name": "conf"}, "data": {"a": "one"}, "binaryData": {"blob": "AP8="}});
    rig.create("configmaps", data).await;
    rig.create(
        "secrets",
        json!({"metadata": {"name": "key"}, "stringData": {"k": SECRET}}),
    )
    .await;
    let volumes = json!([
        {"name": "conf", "configMap": {"name": "conf"}},
        {"name": "key", "secret": {"secretName": "key", "items": [{"key": "k", "path": "dir/k", "mode": 0o400}]}},
        {"name": "later", "configMap": {"name": "later", "optional": true}},
        {"name": "own", "downwardAPI": {"items": [{"path": "tier", "fieldRef": {"fieldPath": "metadata.labels['tier']"}}]}},
        {"name": "scratch", "emptyDir": {}},
    ]);
    let mount = |name: &str, path: &str, sub_path: &str| json!({"name": name, "mountPath": path, "subPath": sub_path});
    let mounts = [
        mount("conf", "/etc/farnode-test/conf", ""),
        mount("conf", "/etc/farnode-test.ini", "a"),
        mount("key", "/data/key", ""),
        mount("later", "/later", ""),
        mount("own", "/etc/farnode-test/conf/own", ""),
        mount("scratch", "/data", "deep/er"),
    ];
    let from = |name: &str, source: Value| json!({"name": name, "valueFrom": source});
    let env = json!([
        from(
            "A",
            json!({"configMapKeyRef": {"name": "conf", "key": "a"}})
        ),
        from("K", json!({"secretKeyRef": {"name": "key", "key": "k"}})),
        from("IP", json!({"fieldRef": {"fieldPath": "status.podIP"}})),
        from("HOST", json!({"fieldRef": {"fieldPath": "status.hostIP"}})),
        from(
            "CPU",
            json!({"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}})
        ),
    ]);
    let script = r#"R=$FARNODE_ROOT; C=$R/etc/farnode-test/conf; touch made
        echo "start $(IP) $HOST $CPU" `od -An -tx1 $C/blob` `stat -Lc %a key/dir/k` `test "$K" = "$(cat key/dir/k)" && echo same`
        while :; do echo "now env=$A file=`cat $C/a` sub=`cat $R/etc/farnode-test.ini` later=`cat $R/later/x 2>/dev/null` tier=`cat $C/own/tier` key=`wc -c < key/dir/k`."; sleep 0.2; done"#;
    let container = json!({"env": env, "volumeMounts": mounts, "workingDir": "/data", "resources": {"limits": {"cpu": "100m"}}});
    let uid = rig
        .script(
            "a",
            script,
            container,
            json!({"spec": {"volumes": volumes}}),
        )
        .await;
    let output = rig
        .wait_for_output(&uid, "now env=one file=one sub=one later= tier= key=16.")
        .await;
    assert!(
        output.starts_with("start 198.18.9.9 198.18.9.9 100 00 ff 400 same\n"),
        "{output}"
    );
    assert!(
        rig.state()
            .join(format!("pods/{uid}/volumes/scratch/deep/er/made"))
            .exists()
    );

    rig.patch("configmaps", "conf", json!({"data": {"a": "two"}}))
        .await;
    rig.patch(
        "secrets",
        "key",
        json!({"stringData": {"k": format!("{SECRET}!")}}),
    )
    .await;
    rig.kubectl("create configmap later --from-literal=x=here")
        .await
        .ok();
    rig.kubectl("label pod a tier=gold").await.ok();
    rig.wait_for_output(
        &uid,
        "now env=one file=two sub=one later=here tier=gold key=17.",
    )
    .await;
    assert_eq!(
        rig.get("pods", "a").await["status"]["containerStatuses"][0]["restartCount"],
        0
    );

    // Every service logs at trace level, into this directory.
    let token = std::fs::read_dir(rig.state().join(format!("pods/{uid}/volumes")))
        .unwrap()
        .find_map(|volume| std::fs::read_to_string(volume.unwrap().path().join("token")).ok())
        .unwrap();
    for secret in [SECRET, "czNjcjN0LW1hcm1hbGFkZ", &token] {
        assert!(
            files_holding(&rig.dir, secret)
                .iter()
                .all(|path| path.extension().is_none_or(|kind| kind != "log")),
            "{secret} was logged"
        );
    }
    assert!(!files_holding(&rig.dir, SECRET).is_empty());
    rig.delete("pods", "a", None).await;
    until("the secret to leave the disk", async || {
        files_holding(&rig.dir, SECRET).is_empty()
    })
    .await;
}

#[tokio::test]
async fn with_bubblewrap_volumes_are_at_their_real_paths() {
    let rig = Rig::with_processes("wrapped", "--sandbox bubblewrap --pod-ip 198.18.9.9").await;
    volumes_follow_edits_and_secrets_go_with_the_pod(&rig).await;
    assert!(
        !std::path::Path::new("/etc/farnode-test").exists()
            && !rig.log("wrapped").contains("not sandboxed")
    );

    let aliases =
        json!({"spec": {"hostAliases": [{"ip": "198.18.0.1", "hostnames": ["db.test"]}]}});
    let script = "grep 198.18 /etc/hosts; cat /etc/hostname /run/secrets/kubernetes.io/serviceaccount/namespace /var/run/secrets/kubernetes.io/serviceaccount/namespace";
    assert_eq!(
        output_of(&rig, "names", script, json!({}), aliases).await,
        "198.18.9.9 names\n198.18.0.1 db.test\nnames\nwrappedwrapped"
    );
}

#[tokio::test]
async fn without_it_they_are_under_farnode_root_and_one_warning_says_so() {
    let rig = Rig::with_processes(
        "unwrapped",
        "--bubblewrap /no/such/bwrap --pod-ip 198.18.9.9",
    )
    .await;
    volumes_follow_edits_and_secrets_go_with_the_pod(&rig).await;
    assert_eq!(
        rig.log("unwrapped")
            .matches("pods are not sandboxed")
            .count(),
        1
    );

    nothing_outlives_a_pod_that_finishes(&rig).await;

    // Even a process that leaves its group and its session ends with the pod.
    rig.script(
        "stray",
        "setsid sleep 600 & exec sleep 600",
        json!({}),
        json!({}),
    )
    .await;
    until("both to run", async || {
        rig.pod_processes("stray").len() == 2
    })
    .await;
    rig.kubectl("delete pod stray").await.ok();
    assert_eq!(rig.pod_processes("stray"), [0; 0]);

    let state = rig.dir.join("other");
    let insisting = farnode(&format!(
        "provider process --node x --state-dir {} --sandbox bubblewrap --bubblewrap /no/such/bwrap",
        state.display()
    ))
    .await;
    insisting.fails_with("/no/such/bwrap is not installed");
}

#[tokio::test]
async fn a_sandboxed_container_sees_nothing_of_other_pods_or_of_farnode() {
    // The tests' own directory is shared, as if it were a system directory, so that only hiding keeps these out.
    let flags = format!(
        "--sandbox bubblewrap --share {0} --hide {0}/pki --hide {0}/kubeconfig",
        SHARED.dir.display()
    );
    let rig = Rig::with_processes("walls", &flags).await;
    let uid = rig
        .script(
            "neighbour",
            "echo mine > /tmp/note; echo up; exec sleep 654",
            json!({}),
            json!({}),
        )
        .await;
    rig.wait_for_output(&uid, "up").await;

    let shared = SHARED.dir.display();
    let state = rig.state();
    let socket = rig.dir.join("walls.sock");
    let checks = [
        "ls /tmp/note".to_owned(),
        "grep -ls 'slee[p].654' /proc/*/cmdline | grep -v self".to_owned(),
        "touch /usr/x".to_owned(),
        "touch /etc/x".to_owned(),
        "ls /root".to_owned(),
        "touch /var/run/secrets/kubernetes.io/serviceaccount/x".to_owned(),
        format!("ls {}/pods", state.display()),
        format!("test -S {}", socket.display()),
        format!("grep client-key {shared}/kubeconfig"),
        format!("ls {shared}/pki/ca.key"),
    ];
    let script: String = checks
        .iter()
        .enumerate()
        .map(|(index, check)| format!("({check}) >/dev/null 2>&1 && echo breached {index}\n"))
        .collect();
    let output = output_of(
        &rig,
        "spy",
        &format!("{script}test -e {shared}/kubeconfig && touch /tmp/own && id -u > /dev/stdout"),
        json!({}),
        json!({}),
    )
    .await;
    let own = rustix::process::geteuid();
    assert_eq!(
        output,
        format!("{}\n", if own.is_root() { 65534 } else { own.as_raw() })
    );

    // A link that an init container plants does not lead the next container's subPath out of the volume.
    let plant = json!([{"name": "plant", "image": "none", "command": ["ln", "-s", "/etc", "/v/out"], "volumeMounts": [{"name": "v", "mountPath": "/v"}]}]);
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/loot", "subPath": "out"}]});
    let refused = output_of(
        &rig,
        "escape",
        "ls /loot",
        mounts,
        json!({"spec": {"initContainers": plant, "volumes": [{"name": "v", "emptyDir": {}}]}}),
    )
    .await;
    assert_eq!(
        refused,
        "cannot mount the volume v at /loot: a symbolic link is in the way"
    );
}

#[tokio::test]
async fn a_pod_calls_the_api_server_with_its_token_and_ca() {
    let kubectl = SHARED
        .programs
        .path(&programs::KUBECTL)
        .unwrap()
        .canonicalize()
        .unwrap();
    let rig = Rig::with_processes(
        "caller",
        &format!("--sandbox bubblewrap --share {}", kubectl.display()),
    )
    .await;
    let config: Value = serde_json::from_slice(&std::fs::read(&rig.kubeconfig).unwrap()).unwrap();
    rig.sync(
        &["caller"],
        &format!(
            "--home-api-server {}",
            text(&config["clusters"][0]["cluster"]["server"])
        ),
    );
    let output = output_of(
        &rig,
        "a",
        &format!("{} auth whoami", kubectl.display()),
        json!({}),
        json!({}),
    )
    .await;
    assert!(
        output.contains("system:serviceaccount:caller:default") && output.contains("[a]"),
        "{output}"
    );
}

async fn nothing_outlives_a_pod_that_finishes(rig: &Rig) {
    let daemonizes = "(setsid sh -c 'touch away; exec sleep 600' &); \
                      until [ -e away ]; do sleep 0.1; done";
    let once = json!({"spec": {"restartPolicy": "Never"}});
    rig.script("parent", daemonizes, json!({}), once).await;
    rig.wait("pods", "parent", |pod| phase(pod) == "Succeeded")
        .await;
    assert_eq!(rig.pod_processes("parent"), [0; 0]);
}

#[tokio::test]
async fn a_daemon_ends_with_its_sandboxed_pod() {
    nothing_outlives_a_pod_that_finishes(&Rig::with_processes("daemonized", "").await).await;
}
