//! Text from a pod stays text: no shell, batch script or option parser reads it.

use std::fs;

use super::*;

/// Text that makes the file if any shell reads it, quoted or not.
fn shell_text(file: &str) -> String {
    format!("a b `touch {file}` $(touch {file}) '; touch {file}; ' \"; touch {file}; \" \\ * ~ %j")
}

#[tokio::test]
async fn variables_arguments_paths_and_annotations_reach_no_shell_and_no_batch_script() {
    needs_root!();
    let flags = "--pods-may-set account,qos,reservation,constraint,time-limit";
    let rig = SlurmRig::start("hostile", flags).await;
    // A shell outside the container would make the first file, and one inside it the second.
    let outside = rig.site.data().join("outside");
    let line = shell_text(outside.to_str().unwrap()) + &shell_text("/data/inside");
    let lines = format!("{line}\n#SBATCH --comment=injected\n{line}");
    let mount_path = format!("/mnt/{},ro,src=/:x", shell_text("inside").replace('/', ""));

    let script = r#"printf '%s|' "$HOSTILE" "$APPTAINER_BIND" "$1" "$2" "$PWD"; ls "$3"; hold"#;
    let pod = rig
        .noting("text", script)
        .annotation("example.com/note", &lines)
        .container(json!({
            "args": ["sh", lines, "--bind=/:/host", mount_path],
            "env": [
                {"name": "HOSTILE", "value": lines},
                {"name": "APPTAINER_BIND", "value": "/:/host"},
            ],
            "workingDir": mount_path,
            "volumeMounts": [
                {"name": "data", "mountPath": "/data"},
                {"name": "data", "mountPath": mount_path},
            ],
        }));
    fs::write(rig.site.data().join("present"), "").unwrap();
    let uid = rig.launch(pod).await;
    let printed = rig.printed("text", "present\n").await;
    let expected = format!("{lines}|/:/host|{lines}|--bind=/:/host|{mount_path}|present\n");
    assert_eq!(printed, expected);
    rig.exec("text", "ls /host")
        .await
        .fails_with("No such file");

    let mut exec = rig.kubectl_command("exec text -- printf %s");
    assert_eq!(run(exec.arg(&lines)).await.ok(), lines);

    let id = rig.job_in(&uid, "RUNNING").await;
    let batch_script = rig
        .slurm(&format!("scontrol write batch_script {id} -"))
        .await;
    assert_contains(&batch_script, "#!");
    let calls = fs::read_to_string(rig.site.dir.join("run/calls")).unwrap();
    for given in [batch_script, calls] {
        assert!(!given.contains("touch"), "{given}");
    }

    let mut refused = Vec::new();
    for key in ["account", "qos", "reservation", "constraint", "time-limit"] {
        for (kind, value) in [("shell", line.as_str()), ("option", "a\n--exclusive")] {
            let name = format!("{key}-{kind}");
            rig.launch(Pod::idle(&name).annotation(&option(key), value))
                .await;
            refused.push((name, key));
        }
    }
    for (name, key) in refused {
        assert_contains(message(&rig.ends_as(&name, "Failed").await), key);
    }
    assert_eq!(rig.site.calls("sbatch").len(), 1);
    assert_eq!(fs::read_dir(rig.site.data()).unwrap().count(), 1);
}
