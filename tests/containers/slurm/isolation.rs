//! What a container sees of the site, and what other users see of the pods.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{site::ACCOUNT, *};

const SECRET: &str = "words-of-the-secret";

/// The files that another user could open below the directory, and the directories that they could
/// list. The owner's group counts as others.
fn open_to_others(path: &Path) -> Vec<PathBuf> {
    let metadata = path.symlink_metadata().unwrap();
    assert_eq!(metadata.uid(), ACCOUNT, "{path:?}");
    let mut open = Vec::new();
    if !metadata.is_symlink() && metadata.mode() & 0o066 != 0 {
        open.push(path.to_owned());
    }
    if metadata.is_dir() && metadata.mode() & 0o011 != 0 {
        for entry in fs::read_dir(path).unwrap() {
            open.extend(open_to_others(&entry.unwrap().path()));
        }
    }
    open
}

async fn host_paths_work_only_where_the_operator_lists_them(rig: &SlurmRig) {
    let with = |name, dir, script| {
        let path = rig.site.dir.join(dir);
        Pod::shell(name, script).data_volume(json!({"hostPath": {"path": path}}))
    };
    rig.assert_outcomes(&[
        (with("writer", "data", "echo kept > /data/file"), ""),
        (
            with("reader", "scratch", "ls /data; touch /data/new 2>&1"),
            "of-the-site\ntouch: /data/new: Read-only file system",
        ),
    ])
    .await;
    assert_eq!(rig.site.noted("file"), ["kept"]);

    rig.launch(with("unlisted", "home", "true")).await;
    let pod = rig.ends_as("unlisted", "Failed").await;
    assert_contains(message(&pod), "--host-path does not list");
    rig.launch(with("escape", "data/out", "true")).await;
    rig.event_saying("escape", "FailedMount", "leads out").await;
}

async fn a_container_sees_only_its_own_files(rig: &SlurmRig) {
    let secret = json!({"metadata": {"name": "key"}, "stringData": {"of-the-pod": SECRET}});
    rig.create("secrets", secret).await;
    let variable = json!({"secretKeyRef": {"name": "key", "key": "of-the-pod"}});
    let neighbour = Pod::shell(
        "neighbour",
        "touch /tmp/of-the-tmp ~/of-the-own; exec sleep 600",
    )
    .container(json!({"env": [{"name": "KEY", "valueFrom": variable}]}))
    .data_volume(json!({"secret": {"secretName": "key"}}));
    let uid = uid_of(&rig.launch_ready(neighbour).await).to_owned();
    let find = "find / -path /proc -prune -o -path /sys -prune -o \
        '(' -name 'of-the-*' -o -name '*.sif' -o -name provider.sock ')' -print 2>/dev/null \
        | sed 's,.*/,,' | sort -u";
    rig.prints("neighbour", find, "of-the-own\nof-the-pod\nof-the-tmp")
        .await;

    let processes = "cat /proc/[0-9]*/cmdline | grep -c -e 'slurm[ds]' -e 'sleep.60[0]'";
    let leaks = "env | grep -e PROVIDERS_OWN -e PROXY -e FARNODE_LOG -e SLURM_CONF; echo clean";
    rig.assert_outcomes(&[
        (Pod::shell("files", &format!("{find}; echo none")), "none"),
        (Pod::shell("processes", processes), "0"),
        (Pod::shell("variables", leaks), "clean"),
        (
            Pod::shell("user", "id -u").security(json!({"runAsUser": 0})),
            "65534",
        ),
    ])
    .await;

    // Anybody at the site can list command lines and jobs.
    assert_eq!(processes_with(SECRET), [0; 0]);
    let fields = rig.job_fields(&rig.job_in(&uid, "RUNNING").await).await;
    assert!(!format!("{fields:?}").contains(SECRET));
    assert_eq!(open_to_others(&rig.state), [""; 0].map(PathBuf::from));

    rig.remove("neighbour").await;
    let dir = rig.state.join("pods").join(uid);
    until("the pod's files to go", async || !dir.exists()).await;
}

#[tokio::test]
async fn a_pod_has_its_own_files_and_the_listed_paths_and_others_have_none_of_them() {
    needs_root!();
    let rig = SlurmRig::new("isolation", "").await;
    let script = "touch of-the-home ../scratch/of-the-site; ln -s ../home ../data/out";
    rig.login_shell(script).await.ok();
    let flags = format!("--host-path {}/scratch:ro", rig.site.dir.display());
    let mut provider = rig.provider(&flags);
    // Users set this for their own containers.
    provider.env("APPTAINER_BIND", rig.site.dir.join("home"));
    rig.serve(provider, "").await;
    join_all([
        host_paths_work_only_where_the_operator_lists_them(&rig).boxed_local(),
        a_container_sees_only_its_own_files(&rig).boxed_local(),
    ])
    .await;
}
