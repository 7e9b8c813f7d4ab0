//! `farnode conformance` against the Slurm provider, under Apptainer.

use std::fs;

use super::*;

/// The checks that do not apply, by the start of their names.
const MAY_SKIP: [&str; 6] = [
    "dns",
    "resize",
    "undeclared",
    "objects",
    "fencing-objects",
    "own-environment",
];

/// One check needs a server that echoes, and Debian's busybox has too plain an `nc` for that.
fn image_with_perl() -> Image {
    let modules = format!("/usr/lib/{}-linux-gnu/perl-base", std::env::consts::ARCH);
    let layer = Layer::new()
        .program("usr/bin/perl", 0o755, "/usr/bin/perl".as_ref())
        .tree(modules.as_ref());
    catalog::busybox().layer(layer.plain())
}

#[tokio::test]
async fn the_slurm_provider_passes_with_the_restart_checks_and_is_left_empty() {
    needs_root!();
    let rig = SlurmRig::new("conform", "").await;
    rig.start_provider(rig.provider("--partition cpu")).await;
    let image = PUBLIC.push("slurm/conform:1", &image_with_perl());

    let request = rig.dir.join("restart");
    let restart = format!(
        "touch {0}; while [ -e {0} ]; do sleep 0.05; done",
        request.display()
    );
    let restarter = async {
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            if request.exists() {
                rig.kill_provider().await;
                rig.restart(&rig.name);
                fs::remove_file(&request).unwrap();
            }
        }
    };
    let line = format!(
        "conformance {} --image {image} --restart-command '{restart}' \
         --timeout 100s --start-timeout 100s",
        rig.socket(&rig.name)
    );
    let mut command = tokio::process::Command::new(FARNODE);
    let output = tokio::select! {
        output = command.args(words(&line)).kill_on_drop(true).output() => output.unwrap(),
        () = restarter => unreachable!(),
    };

    let report = String::from_utf8(output.stdout).unwrap();
    fs::write(rig.dir.join("conformance.log"), &report).unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{report}{errors}");
    assert_contains(&report, " 0 warned");
    for skipped in report.lines().filter_map(|line| line.strip_prefix("skip ")) {
        let is_expected = MAY_SKIP.iter().any(|name| skipped.starts_with(name));
        assert!(is_expected, "{skipped}");
    }
    until("the pods' files and jobs to go", async || {
        let has_files = fs::read_dir(rig.state.join("pods")).unwrap().count() > 0;
        !has_files && rig.slurm("squeue --noheader").await.is_empty()
    })
    .await;
}
