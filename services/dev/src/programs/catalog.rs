//! The programs that can be installed, with their pinned versions.

const KUBERNETES_VERSION: &str = "1.34.3";

/// A program, with the version of it that is installed if it is missing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Program {
    /// The name of its file.
    pub name: &'static str,
    /// Its conda-forge package.
    pub(super) package: &'static str,
    pub(super) version: &'static str,
}

const fn kubernetes(name: &'static str, package: &'static str) -> Program {
    Program {
        name,
        package,
        version: KUBERNETES_VERSION,
    }
}

/// The API server's database.
pub const ETCD: Program = Program {
    name: "etcd",
    package: "etcd",
    version: "3.4.16",
};

/// Kubernetes' API server.
pub const API_SERVER: Program = kubernetes("kube-apiserver", "kubernetes-server");

/// Kubernetes' own controllers, such as those of Jobs and Deployments.
pub const CONTROLLER_MANAGER: Program = kubernetes("kube-controller-manager", "kubernetes-server");

/// Kubernetes' scheduler.
pub const SCHEDULER: Program = kubernetes("kube-scheduler", "kubernetes-server");

/// Kubernetes' command line.
pub const KUBECTL: Program = kubernetes("kubectl", "kubernetes-client");

/// Calls the services and providers by hand.
pub const GRPCURL: Program = Program {
    name: "grpcurl",
    package: "grpcurl",
    version: "1.9.3",
};

/// Sandboxes the process provider's pods.
pub const BUBBLEWRAP: Program = Program {
    name: "bwrap",
    package: "bubblewrap",
    version: "0.11.1",
};

/// Runs the container provider's containers.
pub const RUNC: Program = Program {
    name: "runc",
    package: "runc",
    version: "1.4.1",
};

/// Gives the container provider's pods a way out.
pub const PASTA: Program = Program {
    name: "pasta",
    package: "passt",
    version: "2025_06_11.0293c6f",
};

/// Installs the chart. Only the tests use it.
pub const HELM: Program = Program {
    name: "helm",
    package: "kubernetes-helm",
    version: "4.2.0",
};

/// Reads the services' metrics. Only the tests use it.
pub const PROMETHEUS: Program = Program {
    name: "prometheus",
    package: "prometheus",
    version: "2.34.0",
};

/// Builds farnode's own image. Only the tests use it.
pub const BUILDAH: Program = Program {
    name: "buildah",
    package: "buildah",
    version: "1.43.0",
};

/// What the container provider's DNS is compared with. Only the tests use it.
pub const COREDNS: Program = Program {
    name: "coredns",
    package: "coredns",
    version: "1.8.4",
};

/// The programs that a local cluster cannot do without.
pub const CONTROL_PLANE: &[Program] = &[ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KUBECTL];

/// These are installed along with the required programs, but their absence stops nothing.
pub(crate) const EXTRAS: &[Program] = &[GRPCURL, BUBBLEWRAP];
