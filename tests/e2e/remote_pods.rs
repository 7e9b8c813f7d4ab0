//! Pods in a second cluster.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::*;

async fn with_processes(name: &str) -> Pair {
    let pair = Pair::new(name).await;
    pair.remote.process_provider("--cpu 8");
    pair.remote.services(
        &[name],
        &format!("--disable-taint {}", kubelet_flags_in(&REMOTE)),
        "",
    );
    pair.join("", &kubelet_flags(), "").await;
    pair
}

fn is_disrupted(pod: &Value, reason: &str) -> bool {
    phase(pod) == "Failed"
        && pod["status"]["reason"] == reason
        && condition(pod, "DisruptionTarget")["status"] == "True"
}

#[tokio::test]
async fn a_job_runs_as_a_process_behind_the_remote_and_kubectl_reaches_it() {
    let pair = with_processes("far-job").await;
    let home = &pair.home;
    home.create(
        "configmaps",
        json!({"metadata": {"name": "settings"}, "data": {"colour": "green"}}),
    )
    .await;
    home.create(
        "secrets",
        json!({"metadata": {"name": "login"}, "stringData": {"password": "hunter2"}}),
    )
    .await;
    home.create(
        "secrets",
        json!({"metadata": {"name": "unrelated"}, "stringData": {"password": "other"}}),
    )
    .await;
    let script = r#"echo "$(cat $FARNODE_ROOT/settings/colour) $PASSWORD $HOSTNAME"; while read line; do echo "got $line"; [ $line != end ] || exit 0; done"#;
    let mut template = home.template("work", script);
    let container = json!({
        "stdin": true,
        "env": [{"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}}],
        "volumeMounts": [{"name": "settings", "mountPath": "/settings"}],
    });
    template["spec"]["containers"][0] = merged(template["spec"]["containers"][0].take(), container);
    template["spec"]["volumes"] = json!([{"name": "settings", "configMap": {"name": "settings"}}]);
    home.job("work", template, json!({})).await;
    let pod = home
        .wait_all("pods", "", |pods| pods.first().is_some_and(is_ready))
        .await
        .remove(0);
    let name = name_of(&pod);
    let copy = pair.copy("pods", uid_of(&pod), is_ready).await;
    until("its first line", async || {
        home.kubectl("logs job/work").await.stdout == format!("green hunter2 {name}\n")
    })
    .await;
    assert_eq!(pod["status"]["podIP"], copy["status"]["podIP"]);

    // No value is inlined, and only the Secret that it names and its tokens have left home.
    assert!(!copy.to_string().contains("hunter2"));
    assert_eq!(pair.remote.list("secrets", "").await.len(), 2);
    let namespace = pair.remote.get("namespaces", "far-job").await;
    assert_eq!(
        namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"],
        "baseline"
    );

    // Its token, authority and address are home's.
    let own = "cd $FARNODE_ROOT/var/run/secrets/kubernetes.io/serviceaccount; echo $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT; cat token; echo; cat ca.crt";
    let seen = home
        .kubectl(&format!("exec {name} -- sh -c '{own}'"))
        .await
        .ok();
    let [address, token, authority] = seen.splitn(3, '\n').collect::<Vec<_>>()[..] else {
        panic!("{seen}")
    };
    assert!(
        std::fs::read_to_string(&home.kubeconfig)
            .unwrap()
            .contains(&format!("https://{address}\"")),
        "{address}"
    );
    assert_eq!(
        authority,
        std::fs::read_to_string(SHARED.dir.join("pki/ca.crt")).unwrap()
    );
    for (rig, user) in [
        (home, json!("system:serviceaccount:far-job:default")),
        (&pair.remote, Value::Null),
    ] {
        let review = rig
            .create(
                "/apis/authentication.k8s.io/v1/tokenreviews",
                json!({"spec": {"token": token}}),
            )
            .await;
        assert_eq!(review["status"]["user"]["username"], user);
    }

    // Half-close and exit codes cross both hops.
    let mut exec = home.kubectl_command(&format!(
        "exec -i {name} -- sh -c 'wc -c; echo oops >&2; exit 7'"
    ));
    let mut exec = exec
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    exec.stdin
        .take()
        .unwrap()
        .write_all(&vec![b'x'; 3 << 20])
        .await
        .unwrap();
    let output = exec.wait_with_output().await.unwrap();
    assert_eq!(
        (
            output.status.code(),
            String::from_utf8_lossy(&output.stdout).trim()
        ),
        (Some(7), "3145728")
    );
    assert!(output.stderr.starts_with(b"oops\n"));
    let mut terminal = Terminal::run(home.kubectl_command(&format!(
        "exec -it {name} -- sh -c 'until stty size | grep 30; do sleep 0.1; done'"
    )));
    terminal.expect("30 100").await;
    assert_eq!(terminal.exit_code().await, 0);

    // The process provider forwards to this machine's loopback.
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut forward = home.kubectl_command(&format!(
        "port-forward --address 127.0.0.1 {name} :{}",
        server.local_addr().unwrap().port()
    ));
    let mut forward = forward
        .stdout(std::process::Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(forward.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    let mut client = tokio::net::TcpStream::connect(line.split(' ').nth(2).unwrap())
        .await
        .unwrap();
    client.write_all(b"ping").await.unwrap();
    let mut served = server.accept().await.unwrap().0;
    let mut word = [0; 4];
    served.read_exact(&mut word).await.unwrap();
    served.write_all(b"pong").await.unwrap();
    assert_eq!(&word, b"ping");
    client.read_exact(&mut word).await.unwrap();
    assert_eq!(&word, b"pong");

    let stats = home
        .grpcurl(
            "far-job",
            "farnode.provider.v1.StreamProvider/Stats",
            json!({"node_name": "far-job"}),
            60,
        )
        .await
        .ok();
    assert!(
        stats.contains(uid_of(&pod)) && stats.contains("memoryBytes"),
        "{stats}"
    );

    let mut attached = Terminal::run(home.kubectl_command(&format!("attach -i {name}")));
    attached.type_in("end\n");
    attached.expect("got end").await;
    home.wait("jobs", "work", |job| {
        condition(job, "Complete")["status"] == "True"
    })
    .await;
    assert_eq!(
        home.kubectl("logs job/work --tail=1").await.ok(),
        "got end\n"
    );
    home.delete("jobs", "work", None).await;
    pair.wait_until_clean().await;
    let logs = home.log("far-job") + &home.log("sync");
    assert!(!logs.contains("hunter2") && !logs.contains("aHVudGVyMg"));
}

#[tokio::test]
async fn a_pod_past_its_deadline_keeps_its_logs() {
    let pair = with_processes("far-late").await;
    let home = &pair.home;
    let uid = home
        .script(
            "late",
            "trap 'echo bye; exit' TERM; echo hi; sleep 600 & wait",
            json!({}),
            json!({}),
        )
        .await;
    until("its first line", async || {
        home.kubectl("logs late").await.stdout == "hi\n"
    })
    .await;
    home.patch(
        "pods",
        "late",
        json!({"spec": {"activeDeadlineSeconds": 1}}),
    )
    .await;
    home.wait("pods", "late", |pod| {
        pod["status"]["reason"] == "DeadlineExceeded"
    })
    .await;
    pair.copy("pods", &uid, Value::is_null).await;
    assert_eq!(home.kubectl("logs late").await.ok(), "hi\nbye\n");
}

#[tokio::test]
async fn fields_are_copied_but_for_a_documented_list() {
    let (pair, mock) = Pair::with_mock("far-fields", "", "--token-renewal 0.1").await;
    let home = &pair.home;
    let optional = json!({
        "dnsPolicy": "None", "dnsConfig": {"nameservers": ["192.0.2.53"]}, "hostAliases": [{"ip": "192.0.2.1", "hostnames": ["a"]}],
        "subdomain": "s", "enableServiceLinks": false, "terminationGracePeriodSeconds": 7, "activeDeadlineSeconds": 9999,
        "securityContext": {"runAsUser": 5, "seccompProfile": {"type": "RuntimeDefault"}}, "shareProcessNamespace": true, "os": {"name": "linux"},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
    });
    let labels = json!({"pod-group.scheduling.sigs.k8s.io": "gang", "kept": "yes"});
    home.job(
        "once",
        merged(
            home.template("once", "true"),
            json!({"metadata": {"labels": labels}, "spec": optional}),
        ),
        json!({}),
    )
    .await;
    let pod = home
        .wait_all("pods", "", |pods| pods.first().is_some_and(is_ready))
        .await
        .remove(0);
    let copy = pair.copy("pods", uid_of(&pod), is_ready).await;
    let docs = std::fs::read_to_string(source("docs/cluster-provider.md")).unwrap();
    let fields = || {
        pod["spec"]
            .as_object()
            .unwrap()
            .keys()
            .chain(copy["spec"].as_object().unwrap().keys())
    };
    let differing: std::collections::BTreeSet<_> = fields()
        .filter(|field| pod["spec"][field] != copy["spec"][field])
        .map(String::as_str)
        .collect();
    let expected = [
        "affinity",
        "automountServiceAccountToken",
        "containers",
        "hostname",
        "serviceAccount",
        "serviceAccountName",
        "tolerations",
        "volumes",
    ];
    assert_eq!(Vec::from_iter(differing), expected);
    assert!(
        expected
            .iter()
            .all(|field| *field == "containers" || docs.contains(&format!("`{field}`")))
    );
    assert_eq!(
        merged(copy["spec"]["containers"][0].clone(), json!({"env": null})),
        merged(pod["spec"]["containers"][0].clone(), json!({"env": null}))
    );
    assert_eq!(
        [
            &copy["metadata"]["labels"]["kept"],
            &copy["metadata"]["labels"]["pod-group.scheduling.sigs.k8s.io"]
        ],
        [&json!("yes"), &Value::Null]
    );

    // Edits follow, also after a restart, and leave alone what the remote has added.
    pair.remote
        .patch(
            "pods",
            name_of(&copy),
            json!({"metadata": {"labels": {"theirs": "1"}}}),
        )
        .await;
    home.restart("far-fields");
    home.patch(
        "pods",
        name_of(&pod),
        json!({"metadata": {"labels": {"kept": null}}, "spec": {"containers": [{"name": "main", "image": "new"}]}}),
    )
    .await;
    let edited = pair
        .copy("pods", uid_of(&pod), |copy| {
            copy["spec"]["containers"][0]["image"] == "new"
        })
        .await;
    assert_eq!(
        [
            &edited["metadata"]["labels"]["kept"],
            &edited["metadata"]["labels"]["theirs"]
        ],
        [&Value::Null, &json!("1")]
    );
    let tokens = pair.copy("secrets", uid_of(&pod), Value::is_object).await;
    pair.copy("secrets", uid_of(&pod), |renewed| {
        renewed.is_object() && renewed["data"] != tokens["data"]
    })
    .await;

    pair.remote.kill("sync");
    pair.remote
        .patch(
            "pods",
            &format!("{}/status", name_of(&copy)),
            json!({"status": {"phase": "Succeeded"}}),
        )
        .await;
    home.wait("jobs", "once", |job| {
        condition(job, "Complete")["status"] == "True"
    })
    .await;
    mock.wire.assert_no_revision_repeated(1);
}

#[tokio::test]
async fn a_remote_eviction_or_deletion_has_the_pod_replaced() {
    let (pair, mock) = Pair::with_mock("far-evict", "", "--disruption-timeout 3s").await;
    let home = &pair.home;
    let remote = &pair.remote;
    let running = async |app: &str, other_than: &str| {
        let wanted = |pod: &Value| is_ready(pod) && uid_of(pod) != other_than;
        let pods = home
            .wait_all("pods", &format!("labelSelector=app={app}"), |pods| {
                pods.iter().any(wanted)
            })
            .await;
        let pod = pods.into_iter().find(wanted).unwrap();
        (pair.copy("pods", uid_of(&pod), is_ready).await, pod)
    };
    home.workload("deployments", "web", home.template("web", ""), json!({}))
        .await;
    home.workload("statefulsets", "db", home.template("db", ""), json!({}))
        .await;
    let (copy, evicted) = running("web", "").await;
    remote
        .create(
            &format!("{}/{}/eviction", remote.path("pods"), name_of(&copy)),
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(&copy)}}),
        )
        .await;
    home.wait("pods", name_of(&evicted), |pod| {
        is_disrupted(pod, "RemoteEvicted")
    })
    .await;

    // A pod that loses our labels has not gone.
    let ((web_copy, web), (db_copy, db)) = (
        running("web", uid_of(&evicted)).await,
        running("db", "").await,
    );
    remote
        .patch(
            "pods",
            name_of(&db_copy),
            json!({"metadata": {"labels": {"farnode.dev/origin-cluster": null}}}),
        )
        .await;
    pair.copy("pods", uid_of(&db), |copy| {
        copy["metadata"]["labels"]["farnode.dev/origin-cluster"].is_string()
    })
    .await;
    assert!(is_ready(&home.get("pods", "db-0").await));

    // As on a dead node, these stay Terminating.
    mock.script().slow_stops = true;
    let history = home.history("pods", "").await;
    for copy in [&web_copy, &db_copy] {
        remote.delete("pods", name_of(copy), Some(3600)).await;
    }
    history
        .wait(|pod| {
            uid_of(pod) == uid_of(&web)
                && !is_ready(pod)
                && pod["metadata"]["deletionTimestamp"].is_null()
        })
        .await;
    running("web", uid_of(&web)).await;
    let stuck = home
        .wait("pods", "db-0", |pod| {
            pod["metadata"]["deletionTimestamp"].is_string()
        })
        .await;
    mock.wait_for_call(&format!("stop {} 30", uid_of(&db_copy)))
        .await;
    assert_eq!(
        (uid_of(&home.get("pods", "db-0").await), phase(&stuck)),
        (uid_of(&db), "Running")
    );
    mock.exit(uid_of(&db_copy), 0, "", true);
    history
        .wait(|pod| uid_of(pod) == uid_of(&db) && is_disrupted(pod, "RemoteDeleted"))
        .await;
    running("db", uid_of(&db)).await;
}

#[tokio::test]
async fn the_remotes_objections_show_at_home() {
    let (pair, _mock) = Pair::with_mock("far-refuse", "", "").await;
    let home = &pair.home;
    let remote = &pair.remote;
    home.script(
        "privileged",
        "",
        json!({"securityContext": {"privileged": true}}),
        json!({}),
    )
    .await;
    home.wait("pods", "privileged", |pod| {
        phase(pod) == "Pending"
            && text(&pod["status"]["message"]).contains("violates PodSecurity \"baseline")
    })
    .await;
    assert!(
        home.event("privileged", "ProviderRefused")
            .await
            .contains("privileged")
    );
    home.pod(
        "far-system",
        json!({"metadata": {"namespace": "kube-public"}}),
    )
    .await;
    home.wait("/api/v1/namespaces/kube-public/pods", "far-system", |pod| {
        text(&pod["status"]["message"]).contains("never begins with kube-")
    })
    .await;

    let copy = pair
        .copy("pods", &home.pod("pull", json!({})).await, is_ready)
        .await;
    let warn = async |reason: &str| {
        let about = json!({"kind": "Pod", "namespace": remote.name, "name": name_of(&copy), "uid": uid_of(&copy)});
        let event = json!({"metadata": {"generateName": "e"}, "involvedObject": about, "type": "Warning", "reason": reason, "message": "Failed to pull image"});
        remote.create("events", event).await;
        assert_eq!(home.event("pull", reason).await, "Failed to pull image");
    };
    warn("Failed").await;
    home.restart("far-refuse");
    warn("Later").await;
    for reason in ["Failed", "Started"] {
        let events = home
            .list(
                "events",
                &format!("fieldSelector=involvedObject.name=pull,reason={reason}"),
            )
            .await;
        assert_eq!(
            Vec::from_iter(events.iter().map(|event| &event["count"])),
            [1],
            "{reason}"
        );
    }
}

#[tokio::test]
async fn an_unreachable_remote_never_means_a_gone_pod() {
    let mut pair = Pair::new("far-outage").await;
    let mock = pair.mock().await;
    let proxy = Proxy::before(&mut pair.remote).await;
    pair.credentials = pair.remote.kubeconfig.clone();
    pair.join("--remote-grace 8s", "--provider-grace 8s", ONE_WORKER)
        .await;
    let home = &pair.home;
    for index in 0..20 {
        home.pod(
            &format!("p{index}"),
            json!({"spec": {"restartPolicy": "Never"}}),
        )
        .await;
    }
    let all = |ready| {
        move |pods: &[Value]| {
            pods.len() == 20
                && pods
                    .iter()
                    .all(|pod| phase(pod) == "Running" && is_ready(pod) == ready)
        }
    };
    let before = home.wait_all("pods", "", all(true)).await;
    let fail = || {
        proxy.set_rule(|_| Verdict::Fail(500));
        proxy.cut();
    };

    // A metrics API is preferred to the kubelets.
    let usage = json!([{"name": "main", "usage": {"cpu": "5n", "memory": "7Ki"}}]);
    let metrics = json!({"metadata": pair.copy("pods", uid_of(&before[0]), is_ready).await["metadata"], "timestamp": "2030-01-01T00:00:00Z", "containers": usage});
    proxy.set_rule(move |line| {
        if line.contains("metrics.k8s.io") {
            Verdict::Answer(json!({"items": [metrics]}))
        } else {
            Verdict::Pass
        }
    });
    let stats = home
        .grpcurl(
            "far-outage",
            "farnode.provider.v1.StreamProvider/Stats",
            json!({"node_name": "far-outage"}),
            60,
        )
        .await
        .ok();
    assert!(
        stats.contains(uid_of(&before[0])) && stats.contains("7168"),
        "{stats}"
    );

    // A short outage, which the provider meets both in its watch of pods and in its health check.
    fail();
    let tries = || ["/api/v1/pods?", "/version"].map(|path| proxy.requests(&["GET", path]).len());
    let [watches, checks] = tries();
    until("the provider to meet the outage", async || {
        let now = tries();
        now[0] > watches && now[1] > checks
    })
    .await;
    proxy.set_rule(|_| Verdict::Pass);
    home.barrier().await;
    assert_eq!(home.list("pods", "").await, before);

    fail();
    let node = home
        .wait("nodes", "far-outage", |node| !is_ready(node))
        .await;
    assert!(
        text(&condition(&node, "Ready")["message"]).contains("the proxy says no"),
        "{node}"
    );
    // Not even to a provider that has never seen the remote.
    home.restart("far-outage");
    home.wait_for_log("sync", "has not been listed yet").await;
    home.wait_all("pods", "", all(false)).await;
    proxy.set_rule(|_| Verdict::Pass);
    home.wait_all("pods", "", all(true)).await;
    home.barrier().await;
    // The remote's sync may update a copy, but it stops none and sends no revision twice.
    mock.wire.assert_no_revision_repeated(20);
}

#[tokio::test]
async fn pods_without_a_place_are_handed_back_and_lock_out_no_other() {
    let (pair, mock) = Pair::with_mock("far-large", "--unschedulable-timeout 5s", "").await;
    let home = &pair.home;
    let remote = &pair.remote;
    for name in ["far-large", "far-large-1", "far-large-2", "far-large-3"] {
        let mut small = node(name);
        small.capacity.insert("cpu".into(), "4".into());
        mock.ledger.offer(small);
    }
    home.wait("nodes", "far-large", |node| {
        node["status"]["allocatable"]["cpu"] == "16"
    })
    .await;
    let sized = |app: &str, cpu: &str| {
        let mut template = home.template(app, "");
        template["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": cpu}});
        template
    };
    for (round, cause) in [("a", "fits no single node"), ("b", "exceeded quota")] {
        let large = format!("large-{round}");
        let small = format!("small-{round}");
        home.workload(
            "deployments",
            &large,
            sized(&large, "8"),
            json!({"replicas": 2}),
        )
        .await;
        // Their replacements fill the node again, and have to wait.
        let of_large = format!("labelSelector=app={large}");
        let pods = home
            .wait_all("pods", &of_large, |pods| {
                pods.len() >= 4 && pods.iter().any(|pod| phase(pod) == "Failed")
            })
            .await;
        let failed = pods.iter().find(|pod| phase(pod) == "Failed").unwrap();
        assert!(
            is_disrupted(failed, "RemoteUnschedulable")
                && text(&failed["status"]["message"]).contains(cause),
            "{failed}"
        );
        assert!(
            remote
                .list(
                    "pods",
                    &format!("labelSelector=farnode.dev/origin-uid={}", uid_of(failed))
                )
                .await
                .is_empty()
        );
        home.workload("deployments", &small, sized(&small, "1"), json!({}))
            .await;
        home.wait_all("pods", &format!("labelSelector=app={small}"), |pods| {
            pods.iter().any(is_ready)
        })
        .await;
        // Ten generations take half an hour.
        assert!(home.list("pods", &of_large).await.len() < 20);
        home.delete("deployments", &large, None).await;
        home.wait_all("pods", &of_large, <[Value]>::is_empty).await;
        if round == "a" {
            let nowhere = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "none", "labelSelector": {}}]}});
            home.pod("picky", json!({"spec": {"affinity": nowhere}}))
                .await;
            home.wait("pods", "picky", |pod| {
                is_disrupted(pod, "RemoteUnschedulable")
                    && text(&pod["status"]["message"]).contains("for 5s")
            })
            .await;
            remote
                .create(
                    "resourcequotas",
                    json!({"metadata": {"name": "q"}, "spec": {"hard": {"requests.cpu": "6"}}}),
                )
                .await;
            remote
                .wait("resourcequotas", "q", |quota| {
                    quota["status"]["used"].is_object()
                })
                .await;
        }
    }
}
