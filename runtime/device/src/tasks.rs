//! Joins neighbouring tasks of a persistent kernel into launches.

use crate::buffer::Argument;
use crate::device::{Command, Launch};

/// Each command that results, with the index of the first that it stands for. A task's `args` become its kernel's.
pub(crate) fn join_tasks(commands: &[Command]) -> Vec<(usize, Command)> {
    let mut joined = Vec::new();
    for (at, command) in commands.iter().enumerate() {
        match (joined.last_mut(), command) {
            (Some((_, Command::Launch(last))), Command::Launch(next)) if has_room(last, next) => {
                last.args.extend(&next.args)
            }
            _ => joined.push((at, command.clone())),
        }
    }
    for (_, command) in &mut joined {
        if let Command::Launch(Launch { args, persistent: Some(persistent), .. }) = command {
            args.resize(persistent.words.max(args.len() + 1), Argument::number(0));
            args.insert(0, persistent.counter.into());
        }
    }
    joined
}

fn has_room(last: &Launch, next: &Launch) -> bool {
    let is_alike = (last.kernel, last.persistent) == (next.kernel, next.persistent);
    is_alike && last.persistent.is_some_and(|own| last.args.len() + next.args.len() < own.words)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, KernelId, Persistent};

    #[test]
    fn tasks_share_a_launch_until_it_is_full_or_another_command_comes() {
        let task = |words: &[usize]| {
            let (args, persistent) = (
                words.iter().copied().map(Argument::number).collect(),
                Some(Persistent { words: 5, counter: Buffer::EMPTY }),
            );
            let (kernel, grid) = (KernelId(0), [4, 1]);
            Command::Launch(Launch { kernel, grid, threads: 32, shared_bytes: 0, args, dependent: false, persistent })
        };
        let joined = join_tasks(&[task(&[1, 2]), task(&[3, 4]), task(&[5]), Command::Zero(Buffer::EMPTY), task(&[6])]);
        let words =
            |(at, command): (usize, Command)| (at, if let Command::Launch(own) = command { own.args } else { vec![] });
        let expected = [(0, &[0, 1, 2, 3, 4, 0][..]), (2, &[0, 5, 0, 0, 0, 0]), (3, &[]), (4, &[0, 6, 0, 0, 0, 0])];
        let expected = expected.map(|(at, words)| (at, Vec::from_iter(words.iter().copied().map(Argument::number))));
        assert_eq!(Vec::from_iter(joined.into_iter().map(words)), expected);
    }
}
