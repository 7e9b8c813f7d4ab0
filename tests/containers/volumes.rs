//! Volumes, as a container of an image sees them.

use crate::fixtures::*;

fn mount(volume: &str, path: &str, sub_path: &str) -> Value {
    json!({"name": volume, "mountPath": path, "subPath": sub_path})
}

#[tokio::test]
async fn volumes_follow_edits_but_a_sub_path_does_not() {
    needs_root!();
    let node = Node::start("updates", "").await;
    let config = json!({"metadata": {"name": "conf"}, "data": {"a": "one"}});
    node.create("configmaps", config).await;
    let secret = json!({"metadata": {"name": "key"}, "stringData": {"k": "old"}});
    node.create("secrets", secret).await;
    let label = json!({"path": "tier", "fieldRef": {"fieldPath": "metadata.labels['tier']"}});
    let volumes = json!([
        {"name": "conf", "configMap": {"name": "conf"}},
        {"name": "key", "secret": {"secretName": "key"}},
        {"name": "own", "downwardAPI": {"items": [label]}},
        {"name": "scratch", "emptyDir": {}},
    ]);
    let mounts = [
        mount("conf", "/etc/app", ""),
        mount("conf", "/etc/app.ini", "a"),
        mount("own", "/etc/app/own", ""),
        mount("key", "/data/key", ""),
        mount("scratch", "/data", "deep/er"),
    ];
    let script = r#"
        touch /data/x && ! touch /etc/app/x || exit
        while sleep 0.2; do
            echo file=`cat /etc/app/a` sub=`cat /etc/app.ini` key=`cat /data/key/k` \
                tier=`cat /etc/app/own/tier`.
        done"#;
    let pod = Pod::shell("a", script)
        .container(json!({"volumeMounts": mounts}))
        .security(json!({"runAsUser": 1000}))
        .spec(json!({"volumes": volumes}));
    let uid = node.launch(pod).await;
    node.printed("a", "file=one sub=one key=old tier=.").await;

    node.patch("configmaps", "conf", json!({"data": {"a": "two"}}))
        .await;
    node.patch("secrets", "key", json!({"stringData": {"k": "new"}}))
        .await;
    node.kubectl("label pod a tier=gold").await.ok();
    node.printed("a", "file=two sub=one key=new tier=gold.")
        .await;

    // Part of it now belongs to a subordinate id.
    let dir = node.state.join("pods").join(uid);
    assert!(dir.join("volumes/scratch/deep/er/x").exists());
    node.remove("a").await;
    until("the pod's directory to go", async || !dir.exists()).await;
}

#[tokio::test]
async fn fs_group_opens_volumes_to_a_user_who_does_not_own_them() {
    needs_root!();
    let node = Node::start("fs-group", "").await;
    let secret = json!({"metadata": {"name": "key"}, "stringData": {"k": "old"}});
    node.create("secrets", secret).await;
    let context = json!({"securityContext": {"runAsUser": 1000, "fsGroup": 3000}});
    let writer = |name, source| {
        let pod = Pod::shell(name, "touch /data/x; stat -c %u:%g /data/x");
        pod.data_volume(source).spec(context.clone())
    };
    let in_memory = json!({"emptyDir": {"medium": "Memory"}});
    let token = "test -r /var/run/secrets/kubernetes.io/serviceaccount/token && echo readable";
    node.assert_outcomes(&[
        (writer("disk", json!({"emptyDir": {}})), "1000:3000"),
        (writer("memory", in_memory), "1000:3000"),
        (Pod::shell("token", token).spec(context.clone()), "readable"),
    ])
    .await;

    let script = "while sleep 0.2; do echo `cat /data/k` `stat -Lc '%g %a' /data/k`; done";
    let private = json!({"secret": {"secretName": "key", "defaultMode": 0o400}});
    let reader = Pod::shell("reader", script).data_volume(private);
    node.launch(reader.spec(context)).await;
    node.printed("reader", "old 3000 440").await;
    node.patch("secrets", "key", json!({"stringData": {"k": "new"}}))
        .await;
    node.printed("reader", "new 3000 440").await;
}

#[tokio::test]
async fn empty_dirs_are_shared_within_a_pod_and_one_in_memory_has_a_size() {
    needs_root!();
    let node = Node::start("empty-dirs", "").await;
    let after = |script| json!({"initContainers": [Pod::companion("init", script)]});
    let in_memory = json!({"emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}});
    let fill = "cat /data/note; stat -fc %T /data
        head -c 2000000 /dev/zero 2>/dev/null > /data/big || echo full";
    let memory = Pod::shell("memory", fill)
        .data_volume(in_memory)
        .spec(after("echo left > /data/note"));
    let shared_memory = Pod::shell("shm", "cat /dev/shm/note; ls /tmp")
        .data_volume(json!({"emptyDir": {}}))
        .spec(after("echo shared > /dev/shm/note; touch /tmp/own"));
    let read_only = json!([{"name": "data", "mountPath": "/data", "readOnly": true}]);
    let read_only = Pod::shell("read-only", "touch /data/x")
        .data_volume(json!({"emptyDir": {}}))
        .container(json!({"volumeMounts": read_only}));
    node.assert_outcomes(&[
        (memory, "left\ntmpfs\nfull"),
        (shared_memory, "shared"),
        (read_only, "touch: /data/x: Read-only file system"),
    ])
    .await;

    // A link that one container plants does not lead the next one's subPath out of the volume.
    let led_astray = Pod::shell("planted", "ls /loot")
        .data_volume(json!({"emptyDir": {}}))
        .container(json!({"volumeMounts": [mount("data", "/loot", "out")]}))
        .spec(after("ln -s /etc /data/out"));
    node.launch(led_astray).await;
    node.event_saying("planted", "Failed", "a symbolic link is in the way")
        .await;
}

#[tokio::test]
async fn an_images_volumes_exist_and_no_volume_hides_the_pods_own_files() {
    needs_root!();
    let node = Node::start("overlaps", "").await;
    let config = json!({"metadata": {"name": "conf"}, "data": {"a": "one"}});
    node.create("configmaps", config).await;
    let image = |tag, volumes| {
        let image = catalog::busybox().settings(json!({"Volumes": volumes}));
        PUBLIC.push(&format!("overlaps/app:{tag}"), &image)
    };
    let absent = image("absent", json!({"/a": {}, "/a/b": {}, "/data/inner": {}}));
    let absent = Pod::of("absent", &absent)
        .script("touch /a/x /a/b/y; ls /a/b; ls /data")
        .data_volume(json!({"configMap": {"name": "conf"}}));
    let over_etc = |name, source| {
        Pod::shell(name, "ls /etc; cat /etc/hostname")
            .data_volume(source)
            .container(json!({"volumeMounts": [mount("data", "/etc", "")]}))
    };
    let own_hosts = Pod::shell("own", "cat /etc/hosts")
        .data_volume(json!({"configMap": {"name": "conf"}}))
        .container(json!({"volumeMounts": [mount("data", "/etc/hosts", "a")]}));
    node.assert_outcomes(&[
        (absent, "y\na"),
        (
            over_etc("empty", json!({"emptyDir": {}})),
            "hostname\nhosts\nresolv.conf\nempty",
        ),
        (
            over_etc("files", json!({"configMap": {"name": "conf"}})),
            "a\nhostname\nhosts\nresolv.conf\nfiles",
        ),
        (own_hosts, "one"),
    ])
    .await;

    let file = image("file", json!({"/etc/passwd": {}}));
    node.launch(Pod::of("file", &file).script("true")).await;
    node.event_saying("file", "Failed", "the image's volume \"/etc/passwd\"")
        .await;
}
