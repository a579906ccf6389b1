typedef struct { float re, im; } ${name}_complex64;
typedef struct { double re, im; } ${name}_complex128;
