/* What the figures of --plot share. They are SVG, and have one pair of axes. */
#ifndef TSR_CLI_PLOT_H
#define TSR_CLI_PLOT_H

#include "cli.h"

enum { WIDTH = 640, HEIGHT = 380, LEFT = 64, RIGHT = 620, TOP = 64, BOTTOM = 330 };

const char *colour_of(size_t series);

/* The last part of a path, as text. */
void put_name(FILE *out, const char *path);

void draw_title(FILE *out, const char *path);
void draw_x_tick(FILE *out, double x, const char *label);
void draw_y_tick(FILE *out, double y, double value); /* a small one for NaN */
void draw_frame(FILE *out, const char *x_title, const char *y_title);

#endif
