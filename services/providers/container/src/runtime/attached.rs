//! Opens the volumes that lie outside a pod's directory: claims, and paths of the machine.

use std::{
    fs::{self, File, Metadata, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use farnode_pod::manifest::VolumeSpec;
use farnode_pod_runner::{
    files::descriptor_path,
    host_path,
    mounts::{AttachedVolume, AttachedVolumes},
};
use farnode_proto::{
    object::Key,
    provider::{Container, Pod},
};
use rustix::fs::{AtFlags, Gid, chownat};

use super::{context::RuncPodContext, walk::walk};
use crate::error::ActionContext;

/// What a pod's `fsGroup` may do with every file, and with every directory. Set-group-ID on a
/// directory gives that group what is made in it.
const GROUP_FILE_MODE: u32 = 0o660;
const GROUP_DIR_MODE: u32 = 0o2770;

/// Those that the container mounts, with its volumes of `images`. They are opened for each run,
/// since a path of the machine can be replaced.
pub fn open(
    context: &RuncPodContext,
    pod: &Pod,
    spec: &Container,
    images: AttachedVolumes,
) -> io::Result<AttachedVolumes> {
    let mut attached = images;
    for volume in &context.spec.volumes {
        let name = &volume.name;
        if !spec.mounts.iter().any(|mount| mount.volume == *name) {
            continue;
        }
        let settings = &context.settings;
        let opened = match &volume.host_path {
            Some(own) => host_path::attach(own, &settings.host_paths, &settings.hidden)
                .cannot(format_args!(
                    "mount the hostPath {:?} (volume {name})",
                    own.path
                ))
                .map(Some),
            None => open_claim(context, pod, volume),
        };
        attached.extend(opened?.map(|opened| (name.clone(), opened)));
    }

    // The start opens these again. A failure now only has the container wait, and does not end it.
    for mount in &spec.mounts {
        if let Some(volume) = attached.get(&mount.volume) {
            let action = format!(
                "mount the subPath {:?} of the volume {}",
                mount.sub_path, mount.volume
            );
            volume.bind(mount).cannot(action)?;
        }
    }
    Ok(attached)
}

/// `None` unless the volume is a claim.
fn open_claim(
    context: &RuncPodContext,
    pod: &Pod,
    volume: &VolumeSpec,
) -> io::Result<Option<AttachedVolume>> {
    let Some(name) = volume.claim_name(&pod.name) else {
        return Ok(None);
    };
    let mut keys = pod.claims.iter().filter_map(|key| key.parse::<Key>().ok());
    let key = keys.find(|key| key.namespace == pod.namespace && key.name == name);
    let key =
        key.ok_or_else(|| io::Error::other(format!("the claim {name} has no storage here")))?;

    let path = context.settings.layout.claim_data(&key.uid);
    let source = volume.persistent_volume_claim.as_ref();
    Ok(Some(AttachedVolume {
        handle: File::open(&path).cannot(format_args!("open the storage of the claim {name}"))?,
        path,
        read_only: source.is_some_and(|source| source.read_only),
    }))
}

/// Gives the files of the pod's writable claims to its `fsGroup`. It may take long.
///
/// Unless the pod says `Always`, a claim whose top directory has that group is left as it is. A
/// database may refuse files that its group can write to, and it has made those itself.
pub fn give_claims_to_group(context: &RuncPodContext, pod: &Pod) -> io::Result<()> {
    let Some(group) = context.ownership().fs_group else {
        return Ok(());
    };
    let is_forced = context.spec.security_context.fs_group_change_policy == "Always";
    for volume in &context.spec.volumes {
        let claim = open_claim(context, pod, volume)?;
        let Some(claim) = claim.filter(|claim| !claim.read_only) else {
            continue;
        };
        let top = claim.handle.metadata()?;
        if top.gid() == group && !is_forced {
            continue;
        }
        // The top directory comes last, so that a walk that was cut short is made again.
        walk(&claim.handle, &mut |file, metadata| {
            give(file, metadata, group)
        })
        .and_then(|()| give(&claim.handle, &top, group))
        .cannot(format_args!(
            "give the volume {} to its fsGroup",
            volume.name
        ))?;
    }
    Ok(())
}

fn give(file: &File, metadata: &Metadata, group: u32) -> io::Result<()> {
    chownat(
        file,
        c"",
        None,
        Some(Gid::from_raw(group)),
        AtFlags::EMPTY_PATH,
    )?;
    if metadata.is_symlink() {
        return Ok(());
    }
    let added = if metadata.is_dir() {
        GROUP_DIR_MODE
    } else {
        GROUP_FILE_MODE
    };
    fs::set_permissions(
        descriptor_path(file),
        Permissions::from_mode(metadata.mode() | added),
    )
}
