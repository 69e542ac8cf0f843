//! Keeps servers and clients from taking each other's time. Only Linux is pinned.

/// Where a thread may run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cores {
    /// The first core.
    Servers,
    /// The last core.
    Client,
    /// Wherever the system likes.
    Any,
}

impl Cores {
    /// Where the other side runs.
    pub fn other(self) -> Cores {
        match self {
            Cores::Servers => Cores::Client,
            Cores::Client => Cores::Servers,
            Cores::Any => Cores::Any,
        }
    }

    /// Moves the calling thread here.
    pub fn enter(self) {
        #[cfg(target_os = "linux")]
        {
            use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

            static ALLOWED: std::sync::LazyLock<Vec<usize>> = std::sync::LazyLock::new(|| {
                let allowed = sched_getaffinity(None).expect("this thread's cores");
                (0..CpuSet::MAX_CPU)
                    .filter(|core| allowed.is_set(*core))
                    .collect()
            });
            let chosen = match self {
                Cores::Servers => &ALLOWED[..1],
                Cores::Client => &ALLOWED[ALLOWED.len() - 1..],
                Cores::Any => &ALLOWED[..],
            };
            let mut set = CpuSet::new();
            chosen.iter().for_each(|core| set.set(*core));
            sched_setaffinity(None, &set).expect("cores that were allowed");
        }
    }
}
