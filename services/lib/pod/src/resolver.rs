//! A pod's host name, its hosts file and its resolv.conf, as a kubelet writes them.

use std::collections::HashSet;

use farnode_core::{
    lists::append_new,
    text::{clip, one_line},
};
use farnode_proto::provider::{Dns, HostNames, Pod};

use crate::manifest::PodSpec;

/// The most that the kernel takes for a host name.
const MAX_HOSTNAME_BYTES: usize = 64;

/// The most that a resolver reads.
const MAX_NAMESERVERS: usize = 3;

const LOCAL_HOSTS: &str = "# Kubernetes-managed hosts file.
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
";

/// A kubelet cuts a name to this length, before any domain is added.
const MAX_LABEL_BYTES: usize = 63;

/// A name cut to what a host may have, as a kubelet cuts it.
pub fn short_name(name: &str) -> &str {
    clip(name, MAX_LABEL_BYTES).trim_end_matches(['-', '.'])
}

/// What the pod is called: as sync has said, or else by its spec.
pub fn host_names(pod: &Pod, spec: &PodSpec, cluster_domain: &str) -> HostNames {
    if let Some(sent) = &pod.host_names {
        return sent.clone();
    }
    let short = if !spec.hostname_override.is_empty() {
        short_name(&spec.hostname_override)
    } else if !pod.hostname.is_empty() {
        &pod.hostname
    } else {
        &pod.uid
    };

    let mut hosts_file = Vec::new();
    if !spec.subdomain.is_empty() && spec.hostname_override.is_empty() {
        let subdomain = &spec.subdomain;
        let namespace = &pod.namespace;
        hosts_file.push(format!(
            "{short}.{subdomain}.{namespace}.svc.{cluster_domain}"
        ));
    }
    hosts_file.push(short.to_owned());

    let kernel = if spec.set_hostname_as_fqdn {
        hosts_file[0].clone()
    } else {
        short.to_owned()
    };
    HostNames { kernel, hosts_file }
}

/// Fails if the host name is longer than the kernel allows.
pub fn check_length(names: &HostNames) -> Result<(), String> {
    if names.kernel.len() <= MAX_HOSTNAME_BYTES {
        return Ok(());
    }
    Err(format!(
        "the host name {} is longer than {MAX_HOSTNAME_BYTES} characters; shorten it, or drop \
         setHostnameAsFQDN",
        one_line(&names.kernel)
    ))
}

/// The text of /etc/hosts for the pod at this address.
pub fn hosts_file(pod: &Pod, names: &HostNames, ip: &str) -> String {
    let line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join("\t") + "\n";
    let mut text = LOCAL_HOSTS.to_owned();
    text += &line(&format!("{ip} {}", names.hosts_file.join(" ")));
    if !pod.host_aliases.is_empty() {
        text += "\n# Entries added by HostAliases.\n";
    }
    for alias in &pod.host_aliases {
        text += &line(alias);
    }
    text
}

/// The settings in the text of a resolv.conf.
pub fn parse_resolv_conf(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.lines() {
        let mut words = line.split_whitespace().map(str::to_owned);
        match words.next().as_deref() {
            Some("nameserver") => dns.nameservers.extend(words.next()),
            Some("search") => dns.searches = words.filter(|domain| domain != ".").collect(),
            Some("options") => dns.options.extend(words),
            _ => {}
        }
    }
    dns
}

/// The text of a pod's resolv.conf, on a machine with the settings `host`. `own_nameserver` is where
/// the provider serves the cluster's DNS.
pub fn resolv_conf(pod: &Pod, host: &Dns, own_nameserver: &str) -> String {
    let like_host = Dns {
        extends_host: true,
        ..Default::default()
    };
    let own = pod.dns.as_ref().unwrap_or(&like_host);
    let mut dns = if own.extends_host {
        host.clone()
    } else {
        Dns::default()
    };
    if own.own_nameserver {
        dns.nameservers.push(own_nameserver.to_owned());
    }
    append_new(&mut dns.nameservers, &own.nameservers);
    append_new(&mut dns.searches, &own.searches);
    if own.append_host_searches {
        append_new(&mut dns.searches, &host.searches);
    }
    // Of the options that share a name, the pod's last one counts.
    let mut own_names = HashSet::new();
    let mut own_options: Vec<_> = own.options.iter().rev().collect();
    own_options.retain(|option| own_names.insert(option_name(option)));
    dns.options
        .retain(|held| !own_names.contains(option_name(held)));
    dns.options.extend(own_options.into_iter().rev().cloned());

    let mut lines = Vec::new();
    if !dns.searches.is_empty() {
        lines.push(format!("search {}", dns.searches.join(" ")));
    }
    for nameserver in dns.nameservers.iter().take(MAX_NAMESERVERS) {
        lines.push(format!("nameserver {nameserver}"));
    }
    if !dns.options.is_empty() {
        lines.push(format!("options {}", dns.options.join(" ")));
    }
    lines
        .iter()
        .map(|line| line.replace(char::is_control, " ") + "\n")
        .collect()
}

/// The name of an option such as `ndots:5`.
fn option_name(option: &str) -> &str {
    option.split_once(':').map_or(option, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod() -> Pod {
        Pod {
            hostname: "web-0".into(),
            namespace: "shop".into(),
            host_aliases: vec!["10.1.1.1 a b".into()],
            ..Default::default()
        }
    }

    #[test]
    fn a_subdomain_gives_a_full_name_which_can_be_the_host_name() {
        let mut spec = PodSpec {
            subdomain: "web".into(),
            ..Default::default()
        };
        let names = host_names(&pod(), &spec, "cluster.local");
        assert_eq!(names.kernel, "web-0");
        let hosts = hosts_file(&pod(), &names, "10.0.0.2");
        assert!(hosts.contains("\n10.0.0.2\tweb-0.web.shop.svc.cluster.local\tweb-0\n"));
        assert!(hosts.ends_with("\n10.1.1.1\ta\tb\n"));

        spec.set_hostname_as_fqdn = true;
        assert_eq!(
            host_names(&pod(), &spec, "x").kernel,
            "web-0.web.shop.svc.x"
        );
        let too_long = host_names(&pod(), &spec, &"x".repeat(50));
        assert!(
            check_length(&too_long)
                .unwrap_err()
                .contains("setHostnameAsFQDN")
        );
    }

    #[test]
    fn an_override_is_the_only_name_and_is_cut_like_any_other() {
        let spec = PodSpec {
            subdomain: "web".into(),
            hostname_override: format!("{}.b", "a".repeat(62)),
            ..Default::default()
        };
        let names = host_names(&pod(), &spec, "x");
        assert_eq!(names.kernel, "a".repeat(62));
        assert_eq!(names.hosts_file, [names.kernel]);
    }

    #[test]
    fn the_machines_resolver_settings_are_merged_as_the_pod_says() {
        let host = parse_resolv_conf(
            "# a\nnameserver 192.0.2.1\nsearch old\nsearch lab .\noptions ndots:1 edns0\n",
        );
        let with = |dns| resolv_conf(&Pod { dns, ..pod() }, &host, "10.213.0.1");
        let own = Dns {
            nameservers: vec!["10.0.0.10".into()],
            searches: vec!["svc".into()],
            options: vec!["ndots:5".into()],
            ..Default::default()
        };
        assert_eq!(
            with(None),
            "search lab\nnameserver 192.0.2.1\noptions ndots:1 edns0\n"
        );
        assert_eq!(
            with(Some(Dns {
                append_host_searches: true,
                ..own.clone()
            })),
            "search svc lab\nnameserver 10.0.0.10\noptions ndots:5\n"
        );
        assert_eq!(
            with(Some(Dns {
                extends_host: true,
                ..own
            })),
            "search lab svc\nnameserver 192.0.2.1\nnameserver 10.0.0.10\noptions edns0 ndots:5\n"
        );
    }

    /// If each option searched the earlier ones, this would take billions of steps.
    #[test]
    fn the_last_of_many_options_of_one_name_counts() {
        let mut options: Vec<_> = (0..100_000).map(|name| format!("{name}:old")).collect();
        options.push("0:new".into());
        let dns = Some(Dns {
            options,
            ..Default::default()
        });
        let text = resolv_conf(&Pod { dns, ..pod() }, &Dns::default(), "");
        assert!(text.starts_with("options 1:old 2:old ") && text.ends_with(":old 0:new\n"));
    }
}
