//! The tables that the tools print.

use farnode_server::text::one_line;

/// Columns as kubectl sets them.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(comfy_table::presets::NOTHING)
        .set_header(header);
    for column in table
        .add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))))
        .column_iter_mut()
    {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}
