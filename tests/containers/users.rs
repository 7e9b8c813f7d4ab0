//! The provider as root, as an ordinary user, and on machines that give it less than it wants.

use farnode_dev::programs;

use crate::fixtures::{
    unprivileged::{FIRST_ID, ID_COUNT, IdMapper, UID},
    *,
};

/// The machine's ids of the users that an nginx pod's master and worker run as.
async fn users_of_nginx(node: &Node) -> [u32; 2] {
    let pod = node.launch_ready(Pod::nginx("web")).await;
    let ours = machine::descendants_of(node.supervisor(uid_of(&pod)));
    ["nginx: master", "nginx: worker"].map(|title| {
        let mut titled = processes_with(title).into_iter();
        machine::user_of(titled.find(|pid| ours.contains(pid)).unwrap())
    })
}

#[tokio::test]
async fn under_a_root_provider_no_container_is_root_on_the_machine() {
    needs_root!();
    let node = Node::start("as-root", &format!("--id-range {FIRST_ID}:{ID_COUNT}")).await;
    let expected = [FIRST_ID, FIRST_ID + catalog::NGINX_USER];
    assert_eq!(users_of_nginx(&node).await, expected);
}

#[tokio::test]
async fn an_ordinary_user_with_a_range_of_ids_runs_other_users_and_cleans_up_after_them() {
    needs_root!();
    let mut node = Node::new("as-user").await;
    unprivileged::demote(&mut node);
    let _mapper = IdMapper::install(&node);
    let range = format!("--id-range {FIRST_ID}:{ID_COUNT}");
    node.serve(node.provider(&range)).await;
    assert_eq!(machine::user_of(node.pid("as-user")), UID);
    let expected = [UID, FIRST_ID + catalog::NGINX_USER - 1];
    assert_eq!(users_of_nginx(&node).await, expected);

    let layer = Layer::new().owner(1000).dir("own", 0o700).file("own/a", "");
    let image = PUBLIC.push("as-user/app:1", &catalog::busybox().layer(layer.gzip()));
    let script = "umask 77; mkdir /data/own; touch /data/own/a /own/b; stat -c %u:%g /data/own";
    let writer = Pod::of("writer", &image)
        .script(script)
        .data_volume(json!({"emptyDir": {}}))
        .spec(json!({"securityContext": {"runAsUser": 1000, "fsGroup": 3000}}));
    let uid = node.launch(writer).await;
    assert_eq!(node.outcome("writer").await, "1000:3000");
    node.remove("writer").await;
    let dir = node.state.join("pods").join(uid);
    until("the pod's directory to go", async || !dir.exists()).await;

    // The user's pods too outlive the provider.
    node.restart("as-user");
    let fetch = "wget -qO- http://127.0.0.1/";
    until("an exec to work again", async || {
        node.exec("web", fetch).await.stdout.starts_with("web at ")
    })
    .await;
    let table = node.images(&format!("{range} list")).await.ok();
    assert_contains(&table, &image);

    node.terminate("as-user").await;
    let wipe = format!("{range} --wipe");
    node.on_state("provider container", &wipe).await.ok();
    assert!(!node.state.exists());
    assert!(node.network_holders().is_empty());
}

#[tokio::test]
async fn without_a_range_of_ids_it_runs_what_it_can_and_says_what_is_missing() {
    needs_root!();
    let mut node = Node::new("degraded").await;
    unprivileged::demote(&mut node);
    node.serve(node.provider("")).await;
    assert_eq!(users_of_nginx(&node).await, [UID, UID]);
    let event = node.event_saying("web", "NoSubordinateIds", "").await;
    assert_eq!(event["type"], "Warning");

    let layer = Layer::new().owner(1000).file("owned", "unpacked");
    let image = PUBLIC.push("degraded/app:1", &catalog::busybox().layer(layer.gzip()));
    let reader = Pod::of("reader", &image).script("cat /owned");
    assert_eq!(node.run(reader).await, "unpacked");

    node.launch(Pod::idle("other").security(json!({"runAsUser": 1000})))
        .await;
    let message = node.waiting("other", "CreateContainerConfigError").await;
    assert_contains(&message, "subordinate ids");
    let log = node.log("degraded");
    assert_eq!(log.matches("no range of subordinate ids").count(), 1);
}

#[tokio::test]
async fn without_user_namespaces_it_says_so_at_once_and_points_to_plain_dev() {
    needs_root!();
    let mut node = Node::new("no-userns").await;
    program(programs::PASTA).await;
    // The limit is that of the new namespace, and not the machine's.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces; exec \"$@\"";
    let unshare = ["unshare", "--map-root-user", "sh", "-ec", script, "sh"];
    node.launcher.splice(..0, unshare.map(str::to_owned));

    let mut dev = node.farnode(&format!(
        "dev --containers --dir {}/dev",
        node.dir.display()
    ));
    dev.env("FARNODE_EGRESS", "none");
    for command in [node.provider(""), dev] {
        let output = run(&mut command.into()).await.fails_with("user namespaces");
        assert_contains(&output.stderr, "max_user_namespaces");
        assert_contains(&output.stderr, "farnode dev");
    }
    assert!(!node.dir.join("dev/etcd").exists());
}

#[tokio::test]
async fn root_leaves_nothing_in_a_users_state_directory() {
    needs_root!();
    let mut node = Node::new("owned").await;
    let as_root = node.provider("");
    unprivileged::demote(&mut node);
    node.import("app:1", &catalog::busybox()).await;
    let count = || std::fs::read_dir(&node.state).unwrap().count();
    let before = count();

    let refusal = format!("belongs to the user {UID}");
    run(&mut as_root.into()).await.fails_with(&refusal);
    let wipe = format!(
        "provider container --wipe --state-dir {}",
        node.state.display()
    );
    farnode(&wipe).await.fails_with(&refusal);
    assert_eq!(count(), before);
}
