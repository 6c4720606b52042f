//! A radix tree with a page at each node. It only keeps the shape; `prefix_cache` accounts for the memory.

use std::ops::{Index, IndexMut};

/// A token's id, or for a token that stands for other content, a hash with the top bit set. A salt is mixed in.
pub(super) type Key = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    Page(u32),
    Spilled { slot: u32 },
}

#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    /// The length of the sequence, which ends in the node's page.
    pub tokens: usize,
    pub slot: u32,
    pub used: u64,
}

pub(super) struct Node {
    pub parent: Option<NodeId>,
    /// The position of its first key.
    pub start: usize,
    /// Only a full page has children.
    pub keys: Vec<Key>,
    pub place: Place,
    pub snapshots: Vec<Snapshot>,
    /// When it was last used, which is no earlier than any child's last use.
    pub used: u64,
    children: Vec<NodeId>,
}

impl Node {
    pub fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }
}

#[derive(Default)]
pub(super) struct PrefixTree {
    nodes: Vec<Option<Node>>,
    vacant: Vec<NodeId>,
    roots: Vec<NodeId>,
}

impl PrefixTree {
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes[id.0].as_ref()
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().filter_map(|(id, node)| Some((NodeId(id), node.as_ref()?)))
    }

    /// The children of `parent` that begin as `keys` do, each with the length of what they share.
    pub fn overlapping(&self, parent: Option<NodeId>, keys: &[Key]) -> impl Iterator<Item = (NodeId, usize)> {
        let children = parent.map_or(&self.roots, |parent| &self[parent].children);
        let shared = move |id: NodeId| self[id].keys.iter().zip(keys).take_while(|(a, b)| a == b).count();
        children.iter().map(move |&id| (id, shared(id))).filter(|&(_, shared)| shared > 0)
    }

    /// Every node that holds part of a prefix of `keys`, with that prefix's length. Siblings may begin alike.
    pub fn along(&self, keys: &[Key], page_tokens: usize) -> Vec<(NodeId, usize)> {
        let (mut found, mut parent) = (Vec::new(), None);
        for (start, page) in (0..).step_by(page_tokens).zip(keys.chunks(page_tokens)) {
            let first = found.len();
            found.extend(self.overlapping(parent, page).map(|(id, shared)| (id, start + shared)));
            match found[first..].iter().find(|&&(_, length)| length == start + page_tokens) {
                Some(&(whole, _)) => parent = Some(whole),
                None => break,
            }
        }
        found
    }

    /// The nodes from the first page to `last`.
    pub fn path(&self, last: NodeId) -> Vec<NodeId> {
        let mut path: Vec<_> = std::iter::successors(Some(last), |&id| self[id].parent).collect();
        path.reverse();
        path
    }

    pub fn add(&mut self, parent: Option<NodeId>, keys: &[Key], place: Place) -> NodeId {
        let start = parent.map_or(0, |parent| self[parent].start + self[parent].keys.len());
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            NodeId(self.nodes.len() - 1)
        });
        let (snapshots, children) = Default::default();
        self.nodes[id.0] = Some(Node { parent, start, keys: keys.to_vec(), place, snapshots, used: 0, children });
        self.children_mut(parent).push(id);
        id
    }

    /// Returns the node and all that were below it.
    pub fn remove(&mut self, id: NodeId) -> Vec<Node> {
        self.children_mut(self[id].parent).retain(|&child| child != id);
        let (mut removed, mut pending) = (Vec::new(), vec![id]);
        while let Some(id) = pending.pop() {
            pending.append(&mut self[id].children);
            removed.extend(self.nodes[id.0].take());
            self.vacant.push(id);
        }
        removed
    }

    fn children_mut(&mut self, parent: Option<NodeId>) -> &mut Vec<NodeId> {
        match parent {
            Some(parent) => &mut self[parent].children,
            None => &mut self.roots,
        }
    }
}

impl Index<NodeId> for PrefixTree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.get(id).expect("the node was removed")
    }
}

impl IndexMut<NodeId> for PrefixTree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.0].as_mut().expect("the node was removed")
    }
}
