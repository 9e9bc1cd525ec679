//! Keeps an idle link small.

/// Frees what a burst made a queue take, once it has drained, so that an idle link stays small.
pub fn shrink_if_drained<T>(queue: &mut std::collections::VecDeque<T>) {
    if queue.capacity() > 64 && queue.len() <= 8 {
        queue.shrink_to(16);
    }
}
