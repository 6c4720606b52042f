//! How much host memory this process can still take.

use std::fs::read_to_string;
use std::path::Path;

/// For each version of control groups: its controller, its folder, the file of the limit, and the fields of
/// `memory.stat` that the kernel cannot drop. Cached files count towards a limit too, but are dropped on demand.
const VERSIONS: [(&str, &str, &str, [&str; 2]); 2] = [
    ("", "sys/fs/cgroup", "memory.max", ["anon ", "shmem "]),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss ", "total_shmem "]),
];

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The least of the system's figure and those of the process's control groups. `None` where the system does not say.
pub fn available_bytes() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let mut least = field(&read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")? * 1024;
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for (controller, folder, limit_file, held) in VERSIONS {
        let own = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let own = own.filter(|(controllers, _)| controllers.split(',').any(|name| name == controller));
        let room = |group: &Path| {
            let read = |file| read_to_string(root.join(folder).join(group).join(file)).ok();
            let (limit, stat) = (read(limit_file)?.trim().parse::<u64>().ok()?, read("memory.stat")?);
            Some(limit.saturating_sub(held.iter().filter_map(|name| field(&stat, name)).sum()))
        };
        let groups = own.flat_map(|(_, path)| Path::new(path.trim_start_matches('/')).ancestors());
        least = groups.filter_map(room).fold(least, u64::min);
    }
    Some(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 10 kB")].iter().chain(files) {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_group_above_the_process_counts() {
        assert_eq!(available(&[]), Some(10_240));
        let nested = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/memory.max", "5000\n"),
            ("sys/fs/cgroup/a/memory.stat", "anon 900\nfile 3000\nshmem 100\n"),
        ];
        assert_eq!(available(&nested), Some(4000));
        let container = [
            ("proc/self/cgroup", "3:cpu:/x\n2:memory:/not/mounted\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\n"),
        ];
        assert_eq!(available(&container), Some(2500));
    }
}
