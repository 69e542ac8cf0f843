//! What the process holds. Without `/proc`, only tasks are counted.

use std::time::Duration;
use std::{fmt, fs};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy)]
pub struct Resources {
    tasks: usize,
    descriptors: usize,
    /// Resident bytes.
    pub memory: u64,
}

impl Resources {
    pub fn now() -> Resources {
        let mut now = Resources {
            tasks: Handle::current().metrics().num_alive_tasks(),
            descriptors: 0,
            memory: 0,
        };
        if cfg!(target_os = "linux") {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
            let kib = line.unwrap().trim_end_matches("kB").trim();
            now.memory = kib.parse::<u64>().unwrap() * 1024;
            now.descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        }
        now
    }

    /// Waits until there are no more tasks and descriptors than there were.
    pub async fn regained(self) -> Resources {
        let end = Instant::now() + Duration::from_secs(30);
        loop {
            let now = Resources::now();
            if now.tasks <= self.tasks && now.descriptors <= self.descriptors {
                return now;
            }
            assert!(Instant::now() < end, "a leak: from {self} to {now}");
            sleep(Duration::from_millis(5)).await;
        }
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tasks, descriptors, kib) = (self.tasks, self.descriptors, self.memory / 1024);
        write!(f, "{tasks} tasks, {descriptors} descriptors, {kib} KiB")
    }
}
