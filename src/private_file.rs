//! Files that only their owner may read.

use std::{fs, io, path::Path};

/// Makes the folder that `path` lies in, and returns options for creating the file.
pub fn in_folder(path: &Path) -> io::Result<fs::OpenOptions> {
    #[cfg_attr(not(unix), expect(unused_mut))]
    let (mut folder, mut file) = (fs::DirBuilder::new(), fs::OpenOptions::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        folder.mode(0o700);
        file.mode(0o600);
    }
    folder.recursive(true).create(path.parent().unwrap_or(path))?;
    Ok(file)
}
