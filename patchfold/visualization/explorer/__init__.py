"""The interactive page. Bokeh renders, pans and zooms the plot; this package's scripts filter and list rows."""
