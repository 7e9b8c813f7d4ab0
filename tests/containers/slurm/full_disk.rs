//! A state directory that is out of blocks and of inodes, as at the end of a quota.

use super::*;

async fn take_all_blocks(rig: &SlurmRig) {
    let output = rig.login_shell("cat /dev/zero >> ../small/filler").await;
    output.fails_with("No space left on device");
}

async fn take_all_blocks_and_inodes(rig: &SlurmRig) {
    take_all_blocks(rig).await;
    let output = rig.login_shell("cd ../small; seq 2000 | xargs touch").await;
    output.fails_with("No space left on device");
}

#[tokio::test]
async fn on_a_full_disk_a_pod_ends_with_its_exit_code_and_others_can_be_deleted() {
    needs_root!();
    let mut rig = SlurmRig::new("full", "").await;
    rig.state = rig.site.dir.join("small/state");
    // That file system is mounted only at the site, so the services could not reach a socket in it.
    rig.listen = Some(rig.site.dir.join("home/provider.sock"));
    rig.serve(rig.provider(""), "").await;
    rig.occupy_gpu_machine("gpu").await;
    let queued = rig.launch(Pod::idle("queued").on(&rig.node("gpu"))).await;
    let (_, running) = tokio::join!(
        rig.launch_ready(rig.noting("ends", "hold; exit 3")),
        rig.launch_ready(Pod::idle("running")),
    );
    rig.shows("queued", "Queued", "").await;

    // Unlike a disk, tmpfs takes an inode for a hard link, which is how the provider claims a pod.
    take_all_blocks(&rig).await;
    rig.remove("queued").await;
    rig.job_in(&queued, "CANCELLED").await;

    take_all_blocks_and_inodes(&rig).await;
    rig.release("ends");
    assert_eq!(rig.ending("ends").await["exitCode"], 3);

    take_all_blocks_and_inodes(&rig).await;
    rig.remove("running").await;
    rig.ended_jobs_of(uid_of(&running)).await;
}
