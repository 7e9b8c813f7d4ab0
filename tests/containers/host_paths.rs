//! hostPath volumes.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

use crate::fixtures::*;

#[tokio::test]
async fn a_pod_has_the_listed_paths_and_no_others() {
    needs_root!();
    let node = Node::new("host-paths").await;
    // The node's root is another user than the provider's, and cannot pass through this by itself.
    let closed = node.dir.join("closed");
    for (dir, mode) in [
        ("open", 0o777),
        ("fixed", 0o777),
        ("unlisted", 0o777),
        ("", 0o700),
    ] {
        fs::create_dir_all(closed.join(dir)).unwrap();
        fs::set_permissions(closed.join(dir), Permissions::from_mode(mode)).unwrap();
    }
    fs::write(closed.join("fixed/file"), "fixed").unwrap();
    symlink("../unlisted", closed.join("open/out")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(closed.join("open/socket")).unwrap();
    let flags = format!(
        "--host-path {0}/open,{0}/fixed:ro --host-path /dev/zero",
        closed.display()
    );
    node.serve(node.provider(&flags)).await;

    let with = |name, path: &str, kind: &str, script| {
        Pod::shell(name, script)
            .data_volume(json!({"hostPath": {"path": closed.join(path), "type": kind}}))
    };
    node.assert_outcomes(&[
        (
            with(
                "made",
                "open/new",
                "DirectoryOrCreate",
                "printf made > /data/file",
            ),
            "",
        ),
        (with("file", "fixed/file", "File", "cat /data"), "fixed"),
        (
            with("fixed", "fixed", "", "touch /data/new 2>&1"),
            "touch: /data/new: Read-only file system",
        ),
        (
            with("socket", "open/socket", "Socket", "stat -c %F /data"),
            "socket",
        ),
        (
            with(
                "device",
                "/dev/zero",
                "CharDevice",
                "head -c 5 /data | wc -c",
            ),
            "5",
        ),
    ])
    .await;
    assert_eq!(
        fs::read_to_string(closed.join("open/new/file")).unwrap(),
        "made"
    );

    node.launch(with("unlisted", "unlisted", "", "true")).await;
    let pod = node
        .wait("pods", "unlisted", |pod| phase(pod) == "Failed")
        .await;
    assert_contains(text(&pod["status"]["message"]), "--host-path does not list");
    node.launch(with("escape", "open/out", "", "true")).await;
    assert_contains(&node.waiting("escape", "FailedMount").await, "leads out");

    let below = json!({"volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": "new"}]});
    node.launch(with("below", "fixed", "", "true").container(below))
        .await;
    node.waiting("below", "FailedMount").await;
    let inside = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "data", "mountPath": "/data/new"}]});
    assert_contains(
        &node
            .run(with("inside", "fixed", "", "true").container(inside))
            .await,
        "cannot mount anything at /data/new",
    );
    assert!(!closed.join("fixed/new").exists());

    // As under a kubelet, a pod waits for a path that it needs, and does not fail.
    node.launch(with("late", "open/late", "Directory", "echo found"))
        .await;
    node.event_saying("late", "FailedMount", "No such file")
        .await;
    fs::create_dir(closed.join("open/late")).unwrap();
    assert_eq!(node.outcome("late").await, "found");

    // A pod that runs still gets its revisions when its path is no longer listed.
    node.launch_ready(with("stays", "open", "", "exec sleep 600"))
        .await;
    node.start_provider(node.provider("")).await;
    let image = json!({"spec": {"containers": [{"name": "main", "image": "busybox:1.36"}]}});
    node.kubectl(&format!("patch pod stays -p '{image}'"))
        .await
        .ok();
    node.wait("pods", "stays", |pod| main_status(pod)["restartCount"] == 1)
        .await;
}
